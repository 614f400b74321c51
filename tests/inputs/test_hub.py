"""huggingface_hub's real client, against a small hub on a loopback port."""

import shutil
import time
from email.utils import formatdate
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file

import qconvert
from qconvert.base.errors import Refusal, refusal
from qconvert.base.warning import ConversionWarning
from qconvert.commands.inputs import Inputs, open_model
from qconvert.outputs.naming import default_output
from tests.support.command_line import spawn
from tests.support.folders import SHARDS, UP, WEIGHTS, update_of, write_adapter, write_base
from tests.support.hub import DROP, PAGE, Fault, serving_hub
from tests.support.references import GOLDEN

# Every kind of request that opening a base and reading it makes.
REQUESTS = {
    "listing": ("/api/",),
    "config's size": ("HEAD", "config.json"),
    "config": ("GET", "config.json"),
    "shard's size": ("HEAD", SHARDS[0]),
    "header": ("GET", SHARDS[0], "bytes="),
    "shard": ("GET", SHARDS[0], "None"),
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch) as server:
        write_base(server.root / "org/base/main", sharded=True)
        yield server


def cache_whole(name):
    for file in open_model(name, Inputs()).files:
        file.fetch()


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def weights_sent(hub):
    return [name for name in hub.sent if name in SHARDS]


def test_only_the_files_needed_and_each_once(hub):
    unneeded = ["pytorch_model.bin", "consolidated.safetensors", "original/params.json", "trainer_state.json", "a.py"]
    unneeded += ["train.json", "notes.txt", "requirements.txt", "onnx/tokenizer.json", "eval.yaml"]
    for name in [*unneeded, "tokenizer.json", "chat_template.jinja"]:
        (path := hub.root / "org/base/main" / name).parent.mkdir(exist_ok=True)
        path.write_text(name)
    write_adapter(hub.root / "me/lora/main", "org/base", 0.2)
    for _ in range(2):
        checkpoint = open_model("me/lora", Inputs())
        assert update_of(checkpoint) == 0.2
    assert (checkpoint.label, default_output(checkpoint, "-merged")) == ("org/base", Path("lora-merged"))
    sides = [
        "adapter_config.json",
        "chat_template.jinja",
        "config.json",
        "model.safetensors.index.json",
        "tokenizer.json",
    ]
    assert sorted(hub.sent) == sorted([*sides, "adapter_model.safetensors", SHARDS[0]])


def test_code_comes_only_with_a_custom_architecture(hub):
    (write_base(hub.root / "org/custom/main", auto_map={"AutoModel": "modeling.Custom"}) / "modeling.py").write_text(
        "0"
    )
    assert (open_model("org/custom", Inputs()).folder / "modeling.py").exists()


def test_a_command_downloads_only_once_it_will_write(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("qconvert.inputs.hub._FIRST_RANGE", 100)
    shutil.copytree(GOLDEN / "packings" / "gptq-v2", repo := hub.root / "org/whole/main")
    shutil.copytree(GOLDEN / "packings" / "tokenizer", repo, dirs_exist_ok=True)
    inputs = {"base": "org/whole", "adapters": [GOLDEN / "packings" / "adapter"]}
    assert qconvert.gguf(dry_run=True, **inputs).tensors
    with pytest.raises(Refusal, match="output-"):
        qconvert.merge(output=hub.root / "org/base/main", **inputs)
    assert "model.safetensors" not in hub.sent
    qconvert.merge(output="from hub", **inputs)
    qconvert.merge(output="from folder", **inputs | {"base": repo})
    merged = [load_file(tmp_path / name / "model.safetensors") for name in ("from hub", "from folder")]
    assert "model.safetensors" in hub.sent
    np.testing.assert_equal(*merged)


def test_revisions_and_folders(hub, tmp_path):
    write_base(hub.root / "org/base/v2", {UP: WEIGHTS[UP] + 10})
    write_adapter(hub.root / "me/lora/v1/checkpoint-5", "org/base", 0.5)
    assert update_of(open_model("org/base@v2", Inputs())) == 10
    assert update_of(open_model(write_adapter(tmp_path / "pinned", "org/base", revision="v2"), Inputs())) == 11
    assert update_of(open_model("me/lora/checkpoint-5@v1", Inputs())) == 0.5
    assert update_of(open_model("me/lora@v1", Inputs())) == 0.5
    write_adapter(hub.root / "me/runs/main/first/final", "org/base")
    with pytest.raises(Refusal, match="such as `me/runs/first/final`"):
        open_model("me/runs", Inputs())


def test_the_revision_that_unsloth_wrote_is_no_revision(hub, tmp_path):
    assert update_of(open_model(write_adapter(tmp_path / "marked", "org/base", revision="unsloth"), Inputs())) == 1
    with pytest.raises(Refusal, match="no revision `v9`"):
        open_model(write_adapter(tmp_path / "pinned", "org/base", revision="v9"), Inputs())


def test_a_long_header(hub):
    write_base(hub.root / "org/many/main", {f"tensor.{n}": np.float32([n]) for n in range(4000)})
    tensors = open_model("org/many", Inputs()).tensors
    assert "model.safetensors" not in hub.sent
    assert tensors["tensor.3999"].array().tolist() == [3999]


def test_a_mirror_that_ignores_ranges_is_not_read_to_the_end(hub):
    hub.endless = 1
    assert UP in open_model("org/base", Inputs()).tensors
    assert hub.endless < 100


def test_xet_files_convert_as_the_same_folder_does(hub):
    folder = shutil.copytree(GOLDEN / "tiny" / "base", hub.root / "org/tiny/main")
    hub.in_xet = {"tokenizer.json", "model.safetensors"}
    done = spawn("dequantize", "org/tiny", "-o", "from hub")
    assert done.status == 0, done.err
    assert {"xet:tokenizer.json", "xet:model.safetensors"} <= set(hub.sent)
    if int(huggingface_hub.__version__.split(".")[0]) >= 2:
        assert next(hub.cache.rglob("tokenizer.json")).resolve().parents[1] == hub.cache / "blobs"
    qconvert.dequantize(folder, output="from folder")
    assert contents("from hub") == contents("from folder")


def test_a_failure_of_xet_is_refused_by_name_and_its_remedy_works(hub):
    shutil.copytree(GOLDEN / "tiny" / "base", hub.root / "org/tiny/main")
    hub.in_xet = {"tokenizer.json"}
    hub.faults.append(Fault(("reconstructions",), 400))
    done = spawn("inspect", "org/tiny")
    assert done.status == 2
    assert "error[hub-xet]" in done.err
    assert "HF_HUB_DISABLE_XET=1" in done.err
    assert spawn("inspect", "org/tiny", HF_HUB_DISABLE_XET="1").status == 0


@pytest.mark.parametrize("answer", [429, 503, DROP])
@pytest.mark.parametrize("kind", REQUESTS)
def test_a_failure_that_passes_is_waited_out(hub, kind, answer):
    hub.faults.append(fault := Fault(REQUESTS[kind], answer, times=2))
    assert update_of(open_model("org/base", Inputs())) == 0
    assert fault.times == 0


@pytest.mark.parametrize("answer", [503, DROP, PAGE])
@pytest.mark.parametrize("kind", REQUESTS)
def test_a_failure_that_stays_is_refused_as_the_hubs(hub, kind, answer):
    hub.faults.append(Fault(REQUESTS[kind], answer))
    with pytest.raises(Refusal, match="hub-failed") as refused:
        update_of(open_model("org/base", Inputs()))
    if answer == 503:
        assert "HTTP 503" in str(refused.value)
    if answer == PAGE and kind not in ("config", "shard"):  # those show only as a wrong size
        assert "proxy" in str(refused.value)


@pytest.mark.parametrize(
    ("status", "headers", "waits", "hint"),
    [
        (503, {}, [1, 2, 4, 8], "run again later"),
        (503, {"Retry-After": "soon"}, [1, 2, 4, 8], "run again later"),
        (429, {"Retry-After": "60"}, [60] * 4, "run again in 60 s"),
        (429, {"RateLimit": '"api";r=0;t=200'}, [200], "run again in 200 s"),
        (429, {"Retry-After": "3600"}, [], "run again in 3600 s"),
        (403, {}, [], "HF_TOKEN"),
    ],
)
def test_waits_are_as_the_hub_asks_and_bounded(hub, monkeypatch, status, headers, waits, hint):
    monkeypatch.setattr(time, "monotonic", lambda: sum(hub.waits))
    hub.faults.append(Fault(("/api/",), status, headers))
    with pytest.raises(Refusal, match=hint):
        open_model("org/base", Inputs())
    assert hub.waits == waits


def test_retry_after_may_be_a_date(hub, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1e9)
    hub.faults.append(Fault(("/api/",), 503, {"Retry-After": formatdate(1e9 + 45, usegmt=True)}, times=1))
    open_model("org/base", Inputs())
    assert hub.waits == [45]


@pytest.mark.parametrize("answer", [429, 503, DROP, PAGE])
def test_the_cache_serves_when_the_hub_fails(hub, answer):
    cache_whole("org/base")
    hub.faults.append(Fault((), answer, {"Retry-After": "60"}))
    with pytest.warns(ConversionWarning, match="the copy in its cache"):
        assert update_of(open_model("org/base", Inputs())) == 0
    assert 60 not in hub.waits


def test_the_cache_serves_offline(hub, monkeypatch):
    cache_whole("org/base")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    checkpoint = open_model("org/base", Inputs())
    assert update_of(checkpoint) == 0
    assert "the copy in its cache" in checkpoint.notes[0]
    with pytest.raises(Refusal, match="HF_HUB_OFFLINE"):
        open_model("org/other", Inputs())


def test_a_file_that_the_cache_lacks_is_missed_offline(hub, monkeypatch):
    (hub.root / "org/base/main/chat_template.jinja").write_text("trained")
    cache_whole("org/base")
    next(hub.cache.rglob("chat_template.jinja")).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(Refusal, match="whole in the hub's cache"):
        open_model("org/base", Inputs())


def test_a_cache_that_another_program_filled_serves_offline(hub, monkeypatch):
    cache_whole("org/base")
    write_adapter(hub.root / "me/lora/main", "org/base", 0.2)
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        huggingface_hub.hf_hub_download("me/lora", name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(ConversionWarning, match="another program cached `me/lora`"):
        assert update_of(open_model("me/lora", Inputs())) == 0.2


def test_one_failure_does_not_bring_back_an_older_commit(hub, monkeypatch):
    cache_whole("org/base")
    write_base(hub.root / "org/base/main", {name: values + 10 for name, values in WEIGHTS.items()}, sharded=True)
    monkeypatch.setattr("tests.support.hub.commit_of", lambda folder: "b" * 40)
    hub.faults.append(Fault(("/api/",), 503, times=1))
    assert update_of(open_model("org/base", Inputs())) == 10


def test_links_to_private_files_are_refused_whatever_their_folders_are_called(tmp_path):
    base = shutil.copytree(GOLDEN / "tiny" / "base", tmp_path / "base")
    (secret := tmp_path / "blobs" / "id" / "id_rsa").parent.mkdir(parents=True)
    secret.write_text("private")
    (base / "LICENSE").symlink_to(secret)
    with pytest.raises(Refusal, match="foreign-link"):
        qconvert.dequantize(base, output=tmp_path / "out")


def test_refusals_come_before_the_weights(hub, tmp_path):
    def precheck(config):
        raise refusal("family", config["model_type"])

    write_base(hub.root / "org/hqq/main", sharded=True, quantization_config={"quant_method": "hqq"})
    with pytest.raises(Refusal, match="llama"):
        open_model("org/base", Inputs(), precheck)
    with pytest.raises(Refusal, match="`hqq`"):
        open_model("org/hqq", Inputs())
    with pytest.raises(Refusal, match="512 x 128"):
        open_model(write_adapter(tmp_path / "narrow", "org/base", width=64), Inputs())
    assert weights_sent(hub) == []


def test_room_is_needed_for_every_shard(hub, tmp_path, monkeypatch):
    sizes = [(hub.root / "org/base/main" / shard).stat().st_size for shard in SHARDS]
    files = open_model("org/base", Inputs()).files
    assert [file.bytes_to_fetch(tmp_path / "new" / "output") for file in files] == sizes
    usage = shutil.disk_usage(tmp_path)._replace(free=sum(sizes) - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(Refusal, match=r"not enough space.*org/base"):
        files[0].fetch()
    assert weights_sent(hub) == []


def test_a_file_that_differs_from_its_header(hub):
    checkpoint = open_model("org/base", Inputs())
    write_base(hub.root / "org/base/main", {name: -values for name, values in WEIGHTS.items()}, sharded=True)
    with pytest.raises(Refusal, match="arrived different"):
        checkpoint.tensors[UP].array()


@pytest.mark.parametrize(
    ("base", "words"),
    [
        ("org/gated", "(?s)gated.*accept its terms.*--base"),
        ("org/gone", "(?s)org/gone.*--base"),
        ("org/base@v9", "`v9`"),
    ],
)
def test_remedies(hub, tmp_path, base, words):
    write_base(hub.root / "org/gated/main")
    with pytest.raises(Refusal, match=words):
        open_model(write_adapter(tmp_path / "lora", base), Inputs())


def test_a_local_folder_or_a_given_base_asks_no_hub(hub, tmp_path):
    write_base(tmp_path / "org/base", {UP: WEIGHTS[UP] + 3})
    assert update_of(open_model(write_adapter(tmp_path / "lora", "org/gated"), Inputs(base="org/base"))) == 4
    assert hub.sent == []
