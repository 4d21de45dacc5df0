"""Differentiating in whichever framework a kit stands for."""


def gradient_of(fw, function, tensor):
    if fw.name == "jax":
        return fw.jax.grad(lambda x: function(x).sum())(tensor)
    if fw.name == "tensorflow":
        with fw.tf.GradientTape() as tape:
            tape.watch(tensor)
            result = function(tensor)
        return tape.gradient(result, tensor, unconnected_gradients="zero")
    function(tensor.requires_grad_()).sum().backward()
    return tensor.detach() * 0 if tensor.grad is None else tensor.grad
