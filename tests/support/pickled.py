"""A user's class that the pickles in `tests/fixtures` name. It must keep its name and its maths."""

import unifreeze as uf


class Gated(uf.nn.Module):
    def __init__(self):
        self.gain = 0.5
        self.scale = uf.nn.Weight((4,), init=2.0)
        self.shift = uf.nn.Weight((4,), init=0.25, constant=True)
        self.stem = uf.nn.Linear(5, 4)
        self.layers = [uf.nn.Linear(4, 4), uf.nn.Linear(4, 4)]
        self.heads = {"classes": uf.nn.Linear(4, 3)}

    def forward(self, x):
        x = self.stem(x) * self.scale + self.shift
        for layer in self.layers:
            x = x + self.gain * uf.ops.tanh(layer(x))
        return self.heads["classes"](x)
