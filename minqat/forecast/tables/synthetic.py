"""A made-up table for the demo and the tests: hourly sales of a few shops. None of it was measured."""

import numpy as np

from minqat.core.op import Array

COLUMNS = {
    "target": "sales",
    "time": "time",
    "series": "shop",
    "static": "district",
    "known": "promotion",
    "observed": "temperature",
}


def synthetic_sales(shops: int = 8, days: int = 90, seed: int = 0) -> dict[str, Array]:
    """Shops differ in size, and by district in their busy hours and weekends. Promotions and warmth raise sales."""
    rng, hours = np.random.default_rng(seed), np.arange(24 * days)
    hour, weekend, downtown = hours % 24, hours // 24 % 7 >= 5, (np.arange(shops) % 2 == 0)[:, None]

    def rush(peak: Array | int, width: float) -> Array:
        return np.exp(-0.5 * ((hour - peak) / width) ** 2)

    weather = np.convolve(rng.standard_normal(len(hours) + 71), np.hanning(72), "valid")
    temperature = 15 + weather + 4 * np.sin((hour - 9) * np.pi / 12)
    promotion = np.repeat(rng.random((shops, days)) < 0.2, 24, axis=1)
    shape = 0.1 + np.where(downtown, rush(8, 1.2) + rush(13, 1.5), 0.5 * rush(11, 2)) + rush(18 + downtown, 2)
    lift = np.where(weekend, np.where(downtown, 0.5, 1.5), 1) * (1 + 0.7 * promotion) * np.exp(0.02 * weather)
    sales = rng.poisson(np.geomspace(60, 900, shops)[:, None] * shape * lift * rng.lognormal(0, 0.05, shape.shape))
    columns = {
        "shop": np.array([[f"shop {number + 1}"] for number in range(shops)]),
        "district": np.where(downtown, "downtown", "suburb"),
        "time": np.datetime64("2024-01-01T00:00:00") + hours * np.timedelta64(1, "h"),
        "promotion": promotion.astype(int),
        "temperature": temperature.round(1),
        "sales": sales,
    }
    return {name: np.broadcast_to(values, sales.shape).ravel() for name, values in columns.items()}
