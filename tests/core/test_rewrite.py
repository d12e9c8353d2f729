"""What passes are made of."""

import numpy as np

import minqat as mq
from minqat import nn
from minqat.core.device import NUMPY
from minqat.core.graph import capture, replay_node, walk
from minqat.core.op import Spec
from minqat.core.rewrite import Wiring, constant_values, rewrite, subgraph

X = np.float32([[1, -2], [3, 4]])
WEIGHT = mq.Tensor(np.float32([2, 3]), device="numpy")


def captured(function):
    return capture(function, [Spec(X.shape, X.dtype)], NUMPY)


def names(nodes):
    return nodes and [node and node.name for node in nodes]


def test_producers_consumers_and_chains():
    def function(x):
        shared = nn.tanh(x)
        nn.exp(shared)  # which nothing needs
        return nn.relu(nn.sigmoid(shared)), shared * shared

    graph = captured(function)
    wiring, (first, _) = Wiring(graph), graph.outputs
    shared = wiring.find("tanh")[0].outputs[0]
    assert wiring.producer(first).name == "relu" and wiring.producer(graph.inputs[0]) is None
    assert names(wiring.consumers(shared)) == ["sigmoid", "multiply", "multiply"] and wiring.consumers(first) == [None]
    assert names(wiring.match(first, "sigmoid", "relu")) == ["sigmoid", "relu"]
    assert wiring.match(first, "tanh", "relu") is None
    assert wiring.match(first, "tanh", "sigmoid", "relu") is None, "another node reads the tanh"


def test_constants_are_folded_at_their_present_values():
    weight = mq.Tensor(WEIGHT.numpy(), device="numpy")
    graph = captured(lambda x: x * (weight * weight + 1))
    weight.assign([1, 2])
    known, product = constant_values(graph), graph.nodes[-1]
    assert known[product[1].key].tolist() == [2, 5] and product.outputs[0].key not in known


def test_a_rewrite_replaces_nodes_and_a_subgraph_drops_reports():
    quantizer = mq.FakeQuantize.from_observer(mq.observers.MinMax().calibrate(X)).to("numpy")
    graph = captured(lambda x: nn.tanh(quantizer(x)))
    assert names(subgraph(graph).nodes) == ["fake_quantize", "tanh"] and len(graph.reports) == 1
    changed = rewrite(subgraph(graph), lambda node, given: given[:1] if node.op.quantizes else replay_node(node, given))
    np.testing.assert_array_equal(changed(mq.Tensor(X, device="numpy")), np.tanh(X))


def test_a_walk_keeps_only_what_is_asked_for():
    graph = captured(lambda x: nn.tanh(x) + WEIGHT)
    text = {graph.inputs[0].key: "x"}
    walk(
        graph.nodes, text, lambda node, given: [f"{node.op}({', '.join(given)})"], lambda _: "w", {graph.outputs[0].key}
    )
    assert list(text.values()) == ["add(tanh(x), w)"]
