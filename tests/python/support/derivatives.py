"""The ways in which programs ask PyTorch for a tangent or a higher derivative.

Each takes a function from one tensor to another, and a point, and calls the function once.
"""

import torch
from torch.autograd import forward_ad, functional
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp


def direction(x):
    return torch.linspace(0, 50, x.numel(), dtype=x.dtype).cos().view(x.shape)


def loss(f):
    return lambda x: f(x).sin().sum()


def leaf(x):
    return x.detach().requires_grad_()


def gradient(y, x):
    return torch.autograd.grad(y.sin().sum(), x, create_graph=True)[0]


def tangent(f, x):
    return jvp(f, (x,), (direction(x),))[1]


def dual_tangent(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, direction(x)))).tangent


def repeated_gradient(f, x, times):
    x = leaf(x)
    y = f(x)
    for _ in range(times):
        y = gradient(y, x)
    return y


def gradient_penalty(f, x):
    x = leaf(x)
    gradient(f(x), x).square().sum().backward()
    return x.grad


def loss_on(push, f, x):
    x = leaf(x)
    push(f, x).square().sum().backward()
    return x.grad


def loss_on_both(f, x):
    """As in MeanFlow, the tangent itself is computed from what is being trained."""
    x = leaf(x)
    out, dot = jvp(f, (x,), (x.sin(),))
    return torch.autograd.grad((out + dot).square().sum(), x)[0]


def _gradients_of_dual(f, times):
    def run(x):
        y = f(x)
        for _ in range(times):
            y = gradient(y, x)
        return y

    return lambda x: dual_tangent(run, leaf(x))


def _backward_of_vjp(f, x):
    x = leaf(x)
    out, pull = vjp(f, x)
    return gradient(pull(out)[0], x)


def _two_gradients_of_jvp(f, x):
    x = leaf(x)
    return gradient(gradient(tangent(f, x), x), x)


WAYS = {
    "jvp": tangent,
    "jvp without grad mode": torch.no_grad()(tangent),
    "dual tensors": dual_tangent,
    "jacfwd": lambda f, x: jacfwd(f)(x),
    "hessian": lambda f, x: hessian(loss(f))(x),
    "jacrev of jacrev": lambda f, x: jacrev(jacrev(loss(f)))(x),
    "jacrev of jacfwd": lambda f, x: jacrev(jacfwd(loss(f)))(x),
    "jvp of grad": lambda f, x: tangent(grad(loss(f)), x),
    "grad of jvp": lambda f, x: grad(loss(lambda x: tangent(f, x)))(x),
    "backward of grad": lambda f, x: loss_on(lambda f, x: grad(loss(f))(x), f, x),
    "backward of vjp": _backward_of_vjp,
    "gradient penalty": gradient_penalty,
    "create_graph twice": lambda f, x: repeated_gradient(f, x, 2),
    "loss on a jvp": lambda f, x: loss_on(tangent, f, x),
    "loss on a dual tensor": lambda f, x: loss_on(dual_tangent, f, x),
    "loss on a result and its jvp": loss_on_both,
    "backward of a dual tensor": lambda f, x: _gradients_of_dual(f, 1)(x),
    "functional jvp": lambda f, x: functional.jvp(f, x, direction(x))[1],
    "functional hvp": lambda f, x: functional.hvp(loss(f), x, direction(x))[1],
    "functional vhp": lambda f, x: functional.vhp(loss(f), x, direction(x))[1],
    "vectorised hessian": lambda f, x: functional.hessian(loss(f), x, vectorize=True),
    "vectorised forward hessian": lambda f, x: functional.hessian(
        loss(f), x, vectorize=True, outer_jacobian_strategy="forward-mode"
    ),
}
# Ways that fail on PyTorch's own softmax or indexing, and others that give the same.
FOR_PYTORCH = {"loss on a dual tensor": "loss on a jvp", "vectorised forward hessian": "hessian"}
# One for each rule: the tangents and the gradients of the forward, backward and tangent passes.
MAIN_WAYS = ["jvp", "gradient penalty", "jvp of grad", "loss on a result and its jvp"]

# Those for which Rapt has no pass.
BEYOND = {
    "jvp of jvp": lambda f, x: tangent(lambda x: tangent(f, x), x),
    "grad of hessian": lambda f, x: grad(loss(hessian(loss(f))))(x),
    "backward of hessian": lambda f, x: loss_on(lambda f, x: tangent(grad(loss(f)), x), f, x),
    "three backward passes": lambda f, x: repeated_gradient(f, x, 3),
    "two backward passes of a jvp": _two_gradients_of_jvp,
    "two backward passes of a dual tensor": lambda f, x: _gradients_of_dual(f, 2)(x),
}
