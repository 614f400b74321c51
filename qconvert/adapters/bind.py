"""Binds each low-rank update of an adapter to one tensor of the base, turned the way that tensor lies."""

import re

from qconvert.adapters import experts, health
from qconvert.adapters.adapter import Adapter
from qconvert.adapters.coverage import check_coverage
from qconvert.adapters.edits import Lora
from qconvert.adapters.embeddings import Embeddings, missed_scale, missed_scale_refusal, unsaved_tokens
from qconvert.adapters.trainers import tinker, torchtune
from qconvert.adapters.working_copy import WorkingCopy
from qconvert.base.errors import fold_names
from qconvert.base.warning import warn
from qconvert.core import views
from qconvert.core.dora import Term
from qconvert.core.lowrank import LowRank
from qconvert.core.tensor import Tensor
from qconvert.models import anatomy
from qconvert.models.loading import check_mlx_layout

_CONV1D = re.compile(r"(^|\.)(c_attn|q_attn|c_proj|c_fc2?)\.weight$")
_TOKEN_ROWS = ("embed_tokens.weight", "lm_head.weight")


class Binder:
    def __init__(self, model: WorkingCopy, embeddings: Embeddings, adapter: Adapter, weight: float) -> None:
        self._model = model
        self._embeddings = embeddings
        self._adapter = adapter
        self._weight = weight
        self._bound: dict[str, str] = {}  # the adapter's module, for each tensor
        self._zero: list[str] = []
        self._ratios: list[float] = []  # of each update's size to its weight's
        self._misfits: dict[str, health.Shape] = {}
        # GPT-2 and its kin keep weights as [in, out]; others use the same names for linear layers. `fan_in_fan_out`
        # cannot tell: PEFT overwrites it for each layer. A fused q, k and v always has more outputs than inputs.
        attention = (tensor for name, tensor in model.tensors.items() if name.endswith("c_attn.weight"))
        self._conv1d = any(tensor.rows < tensor.width for tensor in attention)

    def bind(self) -> None:
        model, adapter = self._model, self._adapter
        regrouping = experts.Regrouping(model, adapter)
        if adapter.lora_config.from_mlx and not all(saved.name.endswith(_TOKEN_ROWS) for saved in adapter.edits.saved):
            check_mlx_layout(model.config)  # whole tensors are in MLX's layout, which may shift norms or turn kernels
        unused = []
        for lora in tinker.fit_names(adapter.edits.loras, self._weight_of):
            name = self._embeddings.find(f"{lora.module}.weight") or model.find(f"{lora.module}.in_proj_weight")
            if self._is_unused(lora):
                unused.append(lora.module)
            elif name:
                self._bind_lora(name, lora)
            elif lora.magnitude or lora.bias or not regrouping.accept(lora.module, lora.factors):
                model.unmatched(lora.module, adapter)
        for name, lora in (*regrouping.bind(), *experts.bind_parameters(model, adapter)):
            self._bound[name] = lora.module
            self._add(name, Term(lora.factors, self._weight), lora)
        health.refuse_shard(model, self._misfits, self._bound)  # before the faults of shape, which blame the base
        if not model.faults:
            check_coverage(model, adapter, self._bound)
            health.warn_if_large(adapter.label, adapter.lora_config, self._ratios)
        if self._zero:
            message = f"`{adapter.label}` leaves {fold_names(self._zero)} unchanged: the updates are zero"
            if all(map(anatomy.is_in_tower, self._zero)):  # as after any training on text alone
                model.notes.append(message)
            else:
                warn(message)
        if unused:
            model.notes.append(f"the model never uses {fold_names(unused)}, so those updates are left out")

    def _weight_of(self, module: str) -> Tensor | None:
        names = self._model.names.matches(f"{module}.weight")
        return self._model.tensors[names[0]] if names else None

    def _bind_lora(self, name: str, lora: Lora) -> None:
        model, embeddings = self._model, self._embeddings
        if name in self._bound and not embeddings.is_copy(f"{lora.module}.weight"):
            model.fault(name, "adapter-ambiguous", "the adapter has two updates for {}", "save the adapter again")
        self._bound[name] = lora.module
        if torchtune.is_export(self._adapter.config):
            lora = torchtune.as_trained(lora, model.tensors[name], model.text_config, self._adapter.place)
        factors = lora.factors
        by_column = lora.by_column
        has = model.tensors[name].shape
        if not lora.embedding and not lora.kernel and self._is_input_first(name, factors):
            factors, by_column = factors.transposed(), True
        if embeddings.has_token_rows(name) and factors.shape[1:] == has[1:] and factors.shape > has:
            raise unsaved_tokens(f"`{name}`", factors.shape[0], has[0])
        needed = (factors.shape[0], *lora.kernel) if lora.kernel else factors.shape
        if needed != has:
            model.misshapen(name, needed, self._adapter)
            self._misfits[name] = needed
            return
        if embeddings.is_copy(f"{lora.module}.weight") and not lora.zero:
            message = "LoRA on {} gives the encoder and the decoder different embeddings, and the model has only one"
            model.fault(lora.module, "adapter-tying", message, "train again with `trainable_token_indices` instead")
        if lora.embedding and (scale := missed_scale(model, self._adapter, name)) != 1:
            if lora.magnitude:
                raise missed_scale_refusal("DoRA")
            factors = factors.scaled(1 / scale)
        term = Term(factors, self._weight, lora.magnitude, by_column)
        self._add(name, term, lora)
        if lora.reaches_head and embeddings.tied and embeddings.head and name == embeddings.embedding:
            self._add(embeddings.head, term, lora)
        if lora.magnitude:
            health.judge_replacement(model, name, lora.magnitude, factors.size // lora.magnitude.size)
        if lora.bias:
            self._add_bias(lora.module, lora.bias)

    def _add(self, name: str, term: Term, lora: Lora) -> None:
        tensor = self._model.tensors[name]
        if (term.factors.shape[:1], term.factors.size) != (tensor.shape[:1], tensor.size):
            self._model.misshapen(name, term.factors.shape, self._adapter)  # one expert unlike the first
        elif lora.zero and not term.magnitude:
            self._zero.append(name.removesuffix(".weight"))
        else:
            self._ratios.append(health.judge_update(self._model, name, term.factors, lora.embedding))
            if term.weight:
                self._model.terms[name].append(term)

    def _add_bias(self, module: str, update: Tensor) -> None:
        model = self._model
        if not (name := model.find(f"{module}.bias")):
            message = "`lora_bias` trained a bias for {}, and the model has none there to add it to"
            hint = "serve it beside its base with PEFT, or train again without `lora_bias`"
            model.fault(module, "adapter-unmergeable", message, hint)
        elif (bias := model.tensors[name]).shape != update.shape:
            model.misshapen(name, update.shape, self._adapter)
        else:
            model.tensors[name] = views.constant(bias.array() + self._weight * update.array(), bias.dtype)

    def _is_input_first(self, name: str, factors: LowRank) -> bool:
        if self._conv1d or not self._adapter.lora_config.fan_in_fan_out or "auto_map" not in self._model.config:
            return self._conv1d and bool(_CONV1D.search(name))
        # The model's own code may use Conv1D under any name, and QLoRA keeps the flag even where it is wrong.
        if factors.shape[-1] == factors.shape[-2]:
            message = "`fan_in_fan_out` is set, and nothing shows whether the model stores {} as [in, out]"
            hint = "if these are `nn.Linear` layers, set `fan_in_fan_out` to false in `adapter_config.json`"
            self._model.fault(name, "adapter-ambiguous", message, hint)
        return factors.shape != self._model.tensors[name].shape

    def _is_unused(self, lora: Lora) -> bool:
        """An encoder-decoder never calls `shared` itself."""
        is_shared = self._embeddings.shared and lora.embedding and self._model.names.plain(lora.module) == "shared"
        return is_shared or self._model.reuses_earlier(lora.module)
