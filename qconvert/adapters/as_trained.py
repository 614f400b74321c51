"""The base as training saw it: a 16-bit release passes through 4 bits if the user or the trainer's record says so."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from qconvert.adapters import load_in_4bit, record
from qconvert.adapters.adapter import Adapter
from qconvert.adapters.load_in_4bit import FourBit
from qconvert.adapters.trainers.quantization import Loading, recorded_loading
from qconvert.base.errors import Refusal, refusal
from qconvert.base.warning import warn
from qconvert.core.checkpoint import Checkpoint
from qconvert.core.tensor import show_packings
from qconvert.models import registry
from qconvert.models.family import Trait

_CHOOSE = "choose the base with `--simulate-nf4`, `--simulate-fp4` or `--no-simulate-nf4`"


@dataclass(frozen=True)
class Choice:
    """The user's flags. What they leave open comes from the records."""

    quant_type: str | None = None
    keeps_floats: bool = False
    double_quant: bool | None = None
    skip_modules: Sequence[str] | None = None


def base_as_trained(
    base: Checkpoint, adapters: Sequence[Adapter], choice: Choice, merged: Sequence[record.Entry]
) -> tuple[Checkpoint, FourBit | None]:
    """With a note on what it is, and the settings if it is simulated. `merged` is the record of an output to match."""
    packings = show_packings(base.tensors.values())
    if packings:
        _require_no_simulation(choice, f"`{base.label}` is already packed as {packings}")
        if adapters:
            advice = "for the 16-bit weights, give that release with `--base` and `--no-simulate-nf4`"
            base = _with_note(base, f"base: packed as {packings}; {advice}")
        return base, None
    if choice.keeps_floats:
        return base, None

    entry = record.entry_of(adapters, merged)
    if entry and record.SIMULATED in entry:
        loading: Loading | None = Loading(record.simulation(entry))
    elif choice.quant_type:
        loading = None
        with suppress(Refusal):  # the flag is the way past records that are damaged or disagree
            loading = _agreed_loading(base, adapters)
    else:
        loading = _agreed_loading(base, adapters)
        if loading and loading.is_quantized and not _is_to_be_quantized(base, adapters, loading):
            loading = Loading()

    settings = _settings(choice, loading)
    if settings is None:
        if loading is None and any(_may_be_qlora(adapter, base.config) for adapter in adapters):
            note = (
                "base: 16-bit, since nothing records how training loaded it; after `load_in_4bit`, add "
                "`--simulate-nf4`, or `--simulate-fp4` if `bnb_4bit_quant_type` was not set"
            )
            base = _with_note(base, note)
        return base, None
    load_in_4bit.check_model(base.config)
    base = load_in_4bit.simulate(base, settings)
    note = f"base: {sum(bool(tensor.packing) for tensor in base.tensors.values())} layers passed through {settings}"
    if loading and not choice.quant_type:
        note += f", as `{loading.source.name}` records of training; `--no-simulate-nf4` keeps the 16-bit weights"
    return _with_note(base, note), settings


def _with_note(base: Checkpoint, note: str) -> Checkpoint:
    return replace(base, notes=(*base.notes, note))


def _require_no_simulation(choice: Choice, reason: str) -> None:
    if choice.quant_type or choice.double_quant or choice.skip_modules:
        flags = f"`--simulate-{choice.quant_type}`" if choice.quant_type else "`--double-quant` and `--skip-module`"
        raise refusal("simulate-nf4", f"{reason}, and only a 16-bit base can be simulated", f"leave out {flags}")


def _agreed_loading(base: Checkpoint, adapters: Sequence[Adapter]) -> Loading | None:
    """An adapter with no record goes along with the others."""
    loadings = [loading for adapter in adapters if (loading := recorded_loading(adapter))]
    for other in loadings[1:]:
        first = loadings[0]
        if _effect(other, base) != _effect(first, base):
            message = (
                f"the adapters were trained on different bases: `{first.source}` records {first}, and "
                f"`{other.source}` {other if str(other) != str(first) else 'that with other modules skipped'}"
            )
            raise refusal("base-as-trained", message, _CHOOSE)
    return next((loading for loading in loadings if loading.is_quantized), loadings[0] if loadings else None)


def _effect(loading: Loading, base: Checkpoint) -> object:
    """What two records must share. Training in 8 bits is answered with the 16-bit weights."""
    if loading.four_bit:
        return str(loading.four_bit), load_in_4bit.packed_names(base, loading.four_bit)
    return "" if loading.is_8_bit else loading.other


def _is_to_be_quantized(base: Checkpoint, adapters: Sequence[Adapter], loading: Loading) -> bool:
    """Quantizing a merged folder wipes out the updates in it, which is right only if training did so too."""
    earlier = record.merged_adapters(base.metadata)
    if not earlier or not loading.four_bit:
        return True
    named = {record.bare_name(adapter.base) for adapter in adapters if adapter.base}
    if record.bare_name(record.public_name(base.label)) in named:
        return True
    if record.bare_name(str(earlier[0].get("base"))) not in named:
        message = (
            f"`{loading.source}` records 4-bit training, and `{base.label}` is a merged model under another name than "
            "the adapter's base"
        )
        hint = "add `--simulate-nf4` if training loaded this model, or `--no-simulate-nf4` if it loaded the original"
        raise refusal("base-as-trained", message, hint)
    if record.SIMULATED in earlier[0] and str(record.simulation(earlier[0])) != str(loading.four_bit):
        warn(
            f"`{loading.source}` records training on {loading}, and `{base.label}` was not merged on that; "
            "for the base as trained, give every adapter with the original base"
        )
    return False


def _settings(choice: Choice, loading: Loading | None) -> FourBit | None:
    settings = loading.four_bit if loading else None
    if choice.quant_type:
        settings = replace(settings or FourBit(), quant_type=choice.quant_type)
        if settings.experts == "unknown":  # a flag asks for transformers' own rules
            settings = replace(settings, experts="float")
    if settings is None:
        if loading and loading.other:
            _answer_other(loading)
        if choice.double_quant or choice.skip_modules:
            message = "`--double-quant` and `--skip-module` describe a simulated base"
            raise refusal("usage", message, "add `--simulate-nf4` or `--simulate-fp4`")
        return None
    if choice.double_quant is not None:
        settings = replace(settings, double_quant=choice.double_quant)
    if choice.skip_modules:
        settings = replace(settings, skip_modules=tuple(choice.skip_modules))
    return settings


def _answer_other(loading: Loading) -> None:
    message = f"`{loading.source}` records training on a base quantized with {loading}, which qconvert cannot reproduce"
    if loading.is_8_bit:
        warn(f"{message}; the 16-bit weights are used, which 8 bits differ from by a few percent at most")
        return
    hint = "give the quantized model with `--base`, or merge into the 16-bit weights with `--no-simulate-nf4`"
    raise refusal("base-as-trained", message, hint)


def _may_be_qlora(adapter: Adapter, config: dict[str, Any]) -> bool:
    """bitsandbytes packs linear layers. MLX and Tinker do not use it, and encoders are too small to need it."""
    is_elsewhere = adapter.lora_config.from_mlx or any(".unembed_tokens." in key for key in adapter.tensors)  # Tinker's
    is_encoder = "type_vocab_size" in config or registry.has_trait(config, Trait.IS_ENCODER)
    has_linear = any(not lora.embedding and not lora.kernel for lora in adapter.edits.loras)
    return has_linear and not is_elsewhere and not is_encoder and load_in_4bit.can_simulate(config)
