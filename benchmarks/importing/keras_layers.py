"""Small Keras models, as TFLite in float and int8 and as ONNX through tf2onnx.

python -m benchmarks.importing.keras_layers write FOLDER    # needs tensorflow and tf2onnx, and not minqat
python -m benchmarks.importing.keras_layers check FOLDER
"""

import contextlib
import io
import sys
from pathlib import Path

import numpy as np

IMAGE, SIGNAL = (12, 10, 4), (10, 6)


def models(keras):
    """By name, the shape of an input, and a function of it."""
    L = keras.layers

    def chain(*layers):
        return keras.Sequential(list(layers))

    def excited(x):
        y = L.Activation("hard_swish")(L.BatchNormalization()(L.Conv2D(4, 3, padding="same")(x)))
        gate = L.Dense(4, "hard_sigmoid")(L.GlobalAveragePooling2D(keepdims=True)(y))
        return L.Add()([x, L.Multiply()([y, gate])])

    def transformer(x):
        y = L.LayerNormalization()(x + L.MultiHeadAttention(2, 4)(x, x))
        return L.Dense(3)(L.GlobalAveragePooling1D()(L.Dense(8, "gelu")(y)))

    def unet(x):
        y = L.Conv2DTranspose(4, 3, 2, "same", activation="relu")(L.MaxPooling2D()(L.Conv2D(4, 3, padding="same")(x)))
        return L.Conv2D(1, 1, activation="sigmoid")(L.Concatenate()([x, y]))

    activations = ["relu6", "elu", "tanh", "swish", "softplus", "softsign", "mish", "leaky_relu"]
    return {
        "dense": ((7,), chain(L.Rescaling(0.5, 1), L.Dense(8, "relu"), L.Dropout(0.2), L.Dense(3, "softmax"))),
        "activations": (SIGNAL, lambda x: L.Concatenate()([L.Dense(3, name)(x) for name in activations])),
        "convolutions": (IMAGE, chain(
            L.ZeroPadding2D(((0, 1), (1, 2))), L.Conv2D(6, 3, 2, "same"), L.PReLU("uniform", shared_axes=[1, 2]),
            L.DepthwiseConv2D(2, depth_multiplier=2), L.SeparableConv2D(4, 3, padding="same"), L.Conv2D(4, 1, groups=2),
            L.AveragePooling2D(2, padding="same"), L.Flatten(), L.Dense(3),
        )),
        "dilated": (IMAGE, chain(L.Conv2D(4, 3, padding="same", dilation_rate=2), L.GlobalMaxPooling2D())),
        "conv1d": (SIGNAL, chain(L.Conv1D(5, 3, padding="causal", dilation_rate=2), L.MaxPooling1D(), L.Conv1D(4, 2))),
        "resizing": (IMAGE, chain(L.Cropping2D(1), L.UpSampling2D(), L.UpSampling2D(interpolation="bilinear"))),
        "squeeze and excite": (IMAGE, excited),
        "unet": (IMAGE, unet),
        "transposed valid": (IMAGE, chain(L.Conv2DTranspose(3, (4, 2), (2, 3)), L.Permute((3, 1, 2)))),
        "norms": (IMAGE, chain(L.GroupNormalization(2), L.UnitNormalization())),
        "transformer": (SIGNAL, transformer),
        "embedding": ((9,), chain(L.Embedding(20, 6), L.GlobalAveragePooling1D(), L.Dense(2))),
        "lstm": (SIGNAL, chain(L.Bidirectional(L.LSTM(4, return_sequences=True)), L.LSTM(3))),
        "gru": (SIGNAL, chain(L.GRU(4))),
        "unrolled": (SIGNAL, chain(L.LSTM(4, unroll=True, return_sequences=True), L.GRU(3, unroll=True))),
        "mobilenet v3": ((32, 32, 3), keras.applications.MobileNetV3Small((32, 32, 3), weights=None, classes=5)),
    }  # fmt: skip


def write(folder):
    import keras
    import tensorflow as tf
    import tf2onnx

    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    for name, (shape, function) in models(keras).items():
        port = keras.Input(shape, batch_size=1 if name in ("lstm", "gru") else None)
        model = keras.Model(port, function(port))
        model.set_weights([w + rng.uniform(0, 0.2, w.shape) * (w.ndim == 1) for w in model.get_weights()])
        x = np.float32(rng.integers(0, 20, (12, *shape)) if name == "embedding" else rng.normal(size=(12, *shape)))
        np.save(folder / f"{name}.npy", x)
        for form in ("float", "int8", "float16", "onnx"):
            try:
                with contextlib.redirect_stdout(io.StringIO()):
                    if form == "onnx":
                        signature = [tf.TensorSpec(port.shape)]
                        traced = tf.function(model.__call__, input_signature=signature)
                        tf2onnx.convert.from_function(traced, signature, output_path=str(folder / f"{name}.onnx"))
                        continue
                    converter = tf.lite.TFLiteConverter.from_keras_model(model)
                    converter.optimizations = [tf.lite.Optimize.DEFAULT] * (form != "float")
                    converter.target_spec.supported_types = [tf.float16] * (form == "float16")
                    if form == "int8" and name in ("lstm", "gru"):  # the converter's calibrator crashes on loops
                        continue
                    if form == "int8":
                        converter.representative_dataset = lambda x=x: ([each[None]] for each in x)
                    (folder / f"{name}.{form}.tflite").write_bytes(converter.convert())
            except Exception as error:  # TensorFlow's own, of many kinds
                print(f"{name} was not written as {form}: {error!s:.200}")


def check(folder):
    from benchmarks.importing.comparing import print_row

    for path in sorted([*folder.glob("*.tflite"), *folder.glob("*.onnx")]):
        print_row(path.name, path, [np.load(folder / f"{path.name.partition('.')[0]}.npy")])


if __name__ == "__main__":
    {"write": write, "check": check}[sys.argv[1]](Path(sys.argv[2]))
