"""The named losses, on arrays or on symbols."""

from types import ModuleType

from unifreeze_mxnet._arrays import Operand


def named_loss(F: ModuleType, name: str, logits: Operand, target: Operand) -> Operand:
    logits = F.cast(logits, "float32")
    target = F.stop_gradient(F.cast(target, "float32"))
    if name == "cross_entropy":
        counted = target != -100
        picked = F.pick(F.log_softmax(logits), target * counted)
        total = F.sum(F.where(counted, picked, F.zeros_like(picked)))
        return -total / F.maximum(F.sum(counted), 1)
    # Not reshape_like, whose shape inference fails while the target's shape is unknown.
    logits, target = F.reshape(logits, -1), F.reshape(target, -1)
    if name == "mse":
        return F.mean(F.square(logits - target))
    return F.mean(F.Activation(logits, "softrelu") - logits * target)
