"""Scripts for torchrun, on trainers as released, against torchrun with Gloo: `make clients`."""

import pytest
from torch.testing import assert_close

from harness.programs import HVDRUN, Programs
from harness.torchrun import SCRIPTS, TORCHRUN, of_one_process, train

TWO_RANKS = [*HVDRUN, "-np", "2"]
# torchrun gives each rank one thread, and the number decides the last bits of a product.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
IMPORT = "import hvdbind.torch.distributed"


@pytest.fixture
def programs(tmp_path):
    with Programs(tmp_path, "shm") as started:
        yield started


@pytest.fixture(scope="module")
def under_torchrun(tmp_path_factory):
    """Gives the weights of a script's ranks."""
    known = {}

    def weights(script):
        if script not in known:
            with Programs(tmp_path_factory.mktemp(script), "shm") as programs:
                torchrun = [*TORCHRUN, "--nproc-per-node=2", "--no-python"]
                known[script] = train(programs, torchrun, script)
        assert known[script].backend == "gloo"
        return known[script].weights

    return weights


@pytest.mark.parametrize(
    ("flags", "backend"), [([], "gloo"), (["--as-torch"], "hvdbind")], ids=["plain", "as-torch"]
)
@pytest.mark.parametrize("script", ["ddp", "fsdp2", "pipeline", "lightning", "trainer"])
def test_it_reaches_torchruns_weights(programs, under_torchrun, script, flags, backend):
    assert "hvd" not in (SCRIPTS / f"with_{script}.py").read_text()
    outcome = train(programs, [*TWO_RANKS, *flags], script, **ONE_THREAD)
    assert outcome.backend == backend
    assert_close(outcome.weights, under_torchrun(script), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("script", ["ddp", "fsdp2", "lightning"])
def test_those_are_the_weights_of_one_process(under_torchrun, script):
    assert_close(under_torchrun(script), [of_one_process([0, 1])] * 2)


def test_the_stages_make_up_the_model_of_one_process(under_torchrun):
    first, second = under_torchrun("pipeline")
    assert_close({**first, **second}, dict(of_one_process([0])))


def test_trainers_weights_come_from_both_ranks_rows(programs, under_torchrun):
    def alone(rows):
        flags = ["--per_device_train_batch_size", str(rows)]
        return train(programs, [*HVDRUN, "-np", "1"], "trainer", *flags, size=1).weights * 2

    assert_close(under_torchrun("trainer"), alone(8))
    with pytest.raises(AssertionError, match="not close"):
        assert_close(under_torchrun("trainer"), alone(4))


def test_lightnings_own_launcher_on_our_backend(programs, under_torchrun):
    outcome = train(programs, [], "lightning", "hvdbind", first=IMPORT)
    assert outcome.backend == "hvdbind"
    assert_close(outcome.weights, under_torchrun("lightning"))


def test_trainer_takes_a_group_of_ours_that_is_there_already(programs, under_torchrun):
    first = f"{IMPORT}, torch; torch.distributed.init_process_group('hvdbind')"
    outcome = train(programs, TWO_RANKS, "trainer", first=first)
    assert outcome.backend == "hvdbind"
    assert_close(outcome.weights, under_torchrun("trainer"))


@pytest.mark.parametrize("earlier", ["pass", "import accelerate"])
def test_trainers_ddp_backend(programs, under_torchrun, earlier):
    """The script's parser would allow only the names in a list of its own."""
    first = f"""{earlier}
{IMPORT}, transformers
transformers.TrainingArguments.__dataclass_fields__["ddp_backend"].default = "hvdbind"
"""
    outcome = train(programs, TWO_RANKS, "trainer", first=first)
    assert outcome.backend == "hvdbind"
    assert_close(outcome.weights, under_torchrun("trainer"))
