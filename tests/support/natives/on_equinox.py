import equinox as eqx
import jax
import jax.numpy as jnp


class Net(eqx.Module):
    layer1: eqx.nn.Linear
    bn: eqx.nn.BatchNorm
    layer10: eqx.nn.Linear
    head: eqx.nn.Linear

    def __init__(self):
        keys = jax.random.split(jax.random.key(0), 3)
        self.layer1 = eqx.nn.Linear(5, 6, key=keys[0])
        self.bn = eqx.nn.BatchNorm(6, "batch", momentum=0.9, mode="batch")
        self.layer10 = eqx.nn.Linear(6, 6, key=keys[1])
        self.head = eqx.nn.Linear(6, 3, key=keys[2])

    def __call__(self, x, state):
        x, state = self.bn(jnp.tanh(self.layer1(x)), state)
        return self.head(jnp.tanh(self.layer10(x))), state


class Tied(eqx.Module):
    embed: eqx.nn.Embedding
    mid: eqx.nn.Linear
    out: eqx.nn.Embedding

    def __init__(self):
        self.embed = eqx.nn.Embedding(7, 4, key=jax.random.key(0))
        self.mid = eqx.nn.Linear(4, 4, key=jax.random.key(1))
        self.out = eqx.nn.Embedding(weight=self.embed.weight)

    def __call__(self, token):
        return self.out.weight @ self.mid(self.embed(token))


def make_pair():
    return eqx.nn.make_with_state(Net)()
