import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

REPOSITORY = Path(__file__).resolve().parents[1]
# These go first, so that no worker is left with one of them at the end.
SLOWEST_FILES = ["test_engines", "test_native_sources", "test_step", "test_docs", "test_adapt", "test_accuracy"]
SLOWEST_FILES += ["test_export_every_method", "test_failures", "test_run", "test_nt_xent", "test_torch_features"]
SLOWEST_FILES += ["test_named_sets", "test_baselines", "test_teacher", "test_package"]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


def pytest_collection_finish():
    """Spares every later collection of garbage the millions of objects that the imports have made."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets, laid out as docs/data.md describes."""
    root = Path(os.environ.get("CONCEPTSHIFT_TEST_DATA", REPOSITORY.parent / "shared" / "data"))
    if not root.is_dir():
        pytest.skip("the public data sets are absent; point CONCEPTSHIFT_TEST_DATA at them")
    return root


@pytest.fixture(scope="session", autouse=True)
def private_shard_cache(tmp_path_factory):
    """Keeps what tests pack out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONCEPTSHIFT_DATA_CACHE", str(tmp_path_factory.mktemp("shard-cache")))
        yield


@pytest.fixture(scope="session")
def task(tmp_path_factory):
    """A small task as a user would keep it: class folders and a concept table."""
    from tests.support import make_task

    return make_task(tmp_path_factory.mktemp("task"))


@pytest.fixture(scope="session", autouse=True)
def train_on_the_cpu():
    """Also where there is a GPU, since many tests compare bits."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "true")
        yield


@pytest.fixture(autouse=True)
def train_on_the_gpu_if_marked(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    from accelerate.state import AcceleratorState

    # Accelerate keeps its first device for the life of the process.
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    AcceleratorState._reset_state(True)
    yield
    AcceleratorState._reset_state(True)


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    """The folder of a tiny SigLIP with random weights, for 32 pixels, and a tokeniser that spells."""
    import string

    import sentencepiece
    import transformers

    folder = tmp_path_factory.mktemp("siglip")
    with (folder / "spiece.model").open("wb") as file:
        letters = iter([" ".join(string.ascii_lowercase + string.digits)])
        ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=letters, model_writer=file, model_type="char", vocab_size=40, minloglevel=2, **ids
        )
    tokeniser = transformers.SiglipTokenizer(str(folder / "spiece.model"))
    tokeniser.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": len(tokeniser), "bos_token_id": None, "eos_token_id": 1}
    torch.manual_seed(0)
    config = transformers.SiglipConfig(text_config=text, vision_config=sizes | {"image_size": 32, "patch_size": 8})
    model = transformers.SiglipModel(config)
    torch.nn.init.constant_(model.logit_scale, 4.0)
    model.save_pretrained(folder)
    transformers.SiglipImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def dinov2(tmp_path_factory):
    """The folder of a tiny DINOv2 with random weights."""
    import transformers

    folder = tmp_path_factory.mktemp("dinov2")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    torch.manual_seed(0)
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes, initializer_range=0.1)).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        '{"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}'
    )
    return folder
