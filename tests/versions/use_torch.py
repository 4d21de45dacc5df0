"""The checks of one torch. Rank 1 compiles nothing, so compiled ops must pair with eager ones."""

import importlib.util

import checks
import torch
import use_torch_distributed
from outcomes import BREAKS_GRAPH, IN_GRAPH, Outcome
from torch.fx.experimental.proxy_tensor import make_fx

import hvdbind.torch as hvd


def compiled(function, backend="aot_eager", **options):
    return function if hvd.rank() else torch.compile(function, backend=backend, **options)


def takes_collectives():
    """Whether rank 0's graph holds an allreduce."""
    targets = []

    def note(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    result = compiled(lambda own: hvd.allreduce(own + 1) * 2, note)(
        torch.tensor([hvd.rank() * 1.0])
    )
    checks.same(result, [3])
    return hvd.broadcast_object(any("hvdbind" in target for target in targets))


def check_collectives(own, whole):
    def run(own):
        return checks.blocking_collectives(hvd, own.detach()), checks.scaled_sum(hvd, own)

    own = own.clone().requires_grad_()
    results, loss = compiled(run, fullgraph=whole)(own)
    checks.check_blocking(hvd, [result.detach() for result in results])
    loss.backward()
    checks.check_gradient(own.grad)


def check_handles(own):
    def run(own):
        handle = hvd.allreduce_async(own * 2, op=hvd.Sum)
        return hvd.synchronize(handle) + hvd.allreduce_(own + hvd.broadcast_object(1), op=hvd.Sum)

    checks.same(compiled(run)(own), [2 * 3 + 5])


def check_make_fx(own, whole):
    """Its graph holds the collective, or it is refused. It is never left out."""
    try:
        graph = make_fx(lambda own: hvd.allreduce(own, op=hvd.Sum))(own)
    except RuntimeError as error:
        assert not whole and "cannot record" in str(error)
    else:
        checks.same(graph(own * 10), [30])


def check_order_under_inductor(own):
    """The graph has no op that Inductor would write C++ for, which takes far longer."""

    def run(own, other):
        first = hvd.allreduce(own @ own @ own, op=hvd.Sum)
        hvd.allreduce(own, op=hvd.Sum)
        twins = [hvd.allreduce(other, op=hvd.Sum) for _ in range(2)]
        return twins[1], first

    options = {"fx_graph_cache": False}  # a cached graph would skip our lowering
    function = compiled(run, "inductor", fullgraph=True, options=options)
    second, first = function(torch.eye(4) * own, torch.eye(4) * own * 10)
    checks.same(first, torch.eye(4).numpy() * (1 + 8))
    checks.same(second, torch.eye(4).numpy() * 30)


def check_training(wrap):
    features, targets, weights = map(torch.from_numpy, checks.own_problem(hvd))
    model = torch.nn.Linear(3, 1, bias=False)
    model.load_state_dict({"weight": weights.T})
    sgd = torch.optim.SGD(model.parameters(), checks.RATE)
    optimizer = hvd.DistributedOptimizer(sgd, model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), 0)
    hvd.broadcast_optimizer_state(optimizer, 0)

    @wrap
    def step():
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(features), targets).backward()
        optimizer.step()

    for _ in range(checks.STEPS):
        step()
    checks.check_trained(model.weight.detach().T)


def check_checkpoint_after_a_broadcast():
    """A load fills only what the outline has, and zero gradients must not leave that empty."""
    name = "torch.distributed.checkpoint.state_dict"
    if torch.__version__ < (2, 2):
        assert importlib.util.find_spec(name) is None
        return
    states, model = importlib.import_module(name), torch.nn.Linear(1, 1, bias=False)
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()))
    hvd.broadcast_optimizer_state(optimizer, 0)
    outline = states.get_optimizer_state_dict(model, optimizer)
    outline["state"]["weight"]["exp_avg"] = torch.full((1, 1), 7.0)
    states.set_optimizer_state_dict(model, optimizer, optim_state_dict=outline)
    checks.same(optimizer.state[model.weight]["exp_avg"], [[7]])


def check_torchs_sync_batch_norm():
    samples = torch.tensor([[0.0], [1.0], [4.0], [9.0]])
    layer, whole = torch.nn.SyncBatchNorm(1), torch.nn.BatchNorm1d(1)
    hvd.DistributedOptimizer(torch.optim.SGD(layer.parameters(), checks.RATE))
    output = layer(samples.chunk(2)[hvd.rank()])
    torch.testing.assert_close(output, whole(samples).chunk(2)[hvd.rank()])
    torch.testing.assert_close(layer.running_var, whole.running_var)


def check():
    own, number = torch.from_numpy(checks.own_input(hvd)), torch.tensor([hvd.rank() + 1.0])
    checks.check_eager(hvd, own)
    check_training(lambda step: step)
    check_checkpoint_after_a_broadcast()
    check_torchs_sync_batch_norm()
    use_torch_distributed.check()
    whole = takes_collectives()
    check_collectives(own, whole)
    check_handles(number)
    check_make_fx(number, whole)
    check_training(compiled)
    if whole:
        check_order_under_inductor(number)
    return Outcome(f"torch {torch.__version__}", IN_GRAPH if whole else BREAKS_GRAPH)
