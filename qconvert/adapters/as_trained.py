"""The base as training saw it: a 16-bit release passes through 4 bits if the user or the trainer's record says so."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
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
_UNRECORDED = (
    "base: 16-bit, since nothing records how training loaded it; after `load_in_4bit`, add "
    "`--simulate-nf4`, or `--simulate-fp4` if `bnb_4bit_quant_type` was not set"
)


@dataclass(frozen=True)
class SimulationFlags:
    """What they leave open comes from the records."""

    simulate_nf4: bool | None = None  # pass a 16-bit base through NF4, or keep it; None: as training recorded
    simulate_fp4: bool = False
    double_quant: bool | None = None  # of a simulated base: training's `bnb_4bit_use_double_quant`
    skip_modules: Sequence[str] | None = None  # of a simulated base: training's `llm_int8_skip_modules`

    @property
    def quant_type(self) -> str | None:
        if self.simulate_fp4:
            return "fp4"
        return "nf4" if self.simulate_nf4 else None


def base_as_trained(
    base: Checkpoint, adapters: Sequence[Adapter], flags: SimulationFlags, merged: Sequence[record.Entry]
) -> tuple[Checkpoint, FourBit | None]:
    """With a note on what it is, and its config if it is simulated. `merged` is the record of an output to match."""
    if packings := show_packings(base.tensors.values()):
        if flags.quant_type or flags.double_quant or flags.skip_modules:
            message = f"`{base.label}` is already packed as {packings}, and only a 16-bit base can be simulated"
            given = f"`--simulate-{flags.quant_type}`" if flags.quant_type else "`--double-quant` and `--skip-module`"
            raise refusal("simulate-nf4", message, f"leave out {given}")
        if adapters:
            advice = "for the 16-bit weights, give that release with `--base` and `--no-simulate-nf4`"
            base = _with_note(base, f"base: packed as {packings}; {advice}")
        return base, None

    loading = _loading(base, adapters, flags, merged)
    four_bit = _four_bit(flags, loading or Loading())
    if four_bit:
        base = load_in_4bit.simulate(base, four_bit)
        note = f"base: {sum(bool(tensor.packing) for tensor in base.tensors.values())} layers passed through {four_bit}"
        if loading and not flags.quant_type:
            note += f", as `{loading.source.name}` records of training; `--no-simulate-nf4` keeps the 16-bit weights"
        base = _with_note(base, note)
    elif loading is None and any(_may_be_qlora(adapter, base.config) for adapter in adapters):
        base = _with_note(base, _UNRECORDED)
    return base, four_bit


def _with_note(base: Checkpoint, note: str) -> Checkpoint:
    return replace(base, notes=(*base.notes, note))


def _loading(
    base: Checkpoint, adapters: Sequence[Adapter], flags: SimulationFlags, merged: Sequence[record.Entry]
) -> Loading | None:
    """None if nothing says how training held the base."""
    if flags.simulate_nf4 is not None and not flags.quant_type:
        return Loading()
    entry = record.entry_of(adapters, merged)
    if entry and record.SIMULATED in entry:
        return Loading(record.simulation(entry))
    if flags.quant_type:
        with suppress(Refusal):  # the flag is the way past records that are damaged or disagree
            return _agreed_loading(base, adapters)
        return None
    loading = _agreed_loading(base, adapters)
    if loading and loading.four_bit and not _is_to_be_quantized(base, adapters, loading):
        return Loading()
    return loading


def _agreed_loading(base: Checkpoint, adapters: Sequence[Adapter]) -> Loading | None:
    """An adapter with no record goes along with the others."""
    loadings = [loading for adapter in adapters if (loading := recorded_loading(adapter, base.config))]
    for first, second in pairwise(loadings):
        if _effect(first, base) != _effect(second, base):
            other = second if str(second) != str(first) else "that with other modules skipped"
            records = f"`{first.source}` records {first}, and `{second.source}` {other}"
            raise refusal("base-as-trained", f"the adapters were trained on different bases: {records}", _CHOOSE)
    return max(loadings, key=lambda loading: loading.is_quantized, default=None)


def _effect(loading: Loading, base: Checkpoint) -> object:
    """What two records must share. Training in 8 bits is answered with the 16-bit weights."""
    if loading.four_bit:
        return str(loading.four_bit), load_in_4bit.packed_names(base, loading.four_bit)
    return "" if loading.is_8_bit else loading.other


def _is_to_be_quantized(base: Checkpoint, adapters: Sequence[Adapter], loading: Loading) -> bool:
    """Quantizing a merged folder wipes out the updates in it, which is right only if training did so too."""
    earlier = record.merged_adapters(base.metadata)
    named = {record.bare_name(adapter.base) for adapter in adapters if adapter.base}
    if not earlier or record.bare_name(record.public_name(base.label)) in named:
        return True
    if record.bare_name(earlier[0].get("base")) not in named:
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


def _four_bit(flags: SimulationFlags, loading: Loading) -> FourBit | None:
    """The record, with the flags laid over it."""
    four_bit = loading.four_bit
    if flags.quant_type:
        four_bit = replace(four_bit or FourBit(), quant_type=flags.quant_type)
        if four_bit.experts == "unknown":  # a flag asks for transformers' own rules
            four_bit = replace(four_bit, experts="float")
    if four_bit is None:
        if loading.other:
            _answer_other(loading)
        if flags.double_quant or flags.skip_modules:
            message = "`--double-quant` and `--skip-module` describe a simulated base"
            raise refusal("usage", message, "add `--simulate-nf4` or `--simulate-fp4`")
        return None
    if flags.double_quant is not None:
        four_bit = replace(four_bit, double_quant=flags.double_quant)
    if flags.skip_modules:
        four_bit = replace(four_bit, skip_modules=tuple(flags.skip_modules))
    return four_bit


def _answer_other(loading: Loading) -> None:
    message = f"`{loading.source}` records training on a base quantized with {loading}, which qconvert cannot reproduce"
    if not loading.is_8_bit:
        hint = "give the quantized model with `--base`, or merge into the 16-bit weights with `--no-simulate-nf4`"
        raise refusal("base-as-trained", message, hint)
    warn(f"{message}; the 16-bit weights are used, which 8 bits differ from by a few percent at most")


def _may_be_qlora(adapter: Adapter, config: dict[str, Any]) -> bool:
    """bitsandbytes packs linear layers. MLX and Tinker do not use it, and encoders are too small to need it."""
    is_elsewhere = adapter.lora_config.from_mlx or any(".unembed_tokens." in key for key in adapter.tensors)  # Tinker's
    is_encoder = "type_vocab_size" in config or registry.has_trait(config, Trait.IS_ENCODER)
    has_linear = any(not lora.embedding and not lora.kernel for lora in adapter.edits.loras)
    return has_linear and not is_elsewhere and not is_encoder and load_in_4bit.can_simulate(config)
