"""Binds each low-rank update of an adapter to one tensor of the base, turned the way that tensor lies."""

import math
import re

from qconvert.adapters import experts, health
from qconvert.adapters.adapter import Adapter
from qconvert.adapters.edits import GATHER_SHARDS, Lora
from qconvert.adapters.embeddings import Embeddings, missed_scale, missed_scale_refusal, unsaved_tokens
from qconvert.adapters.trainers import tinker, torchtune
from qconvert.adapters.working_copy import WorkingCopy
from qconvert.base.errors import fold_names, refusal, show_shape
from qconvert.base.warning import warn
from qconvert.core import views
from qconvert.core.dora import Term
from qconvert.core.lowrank import LowRank
from qconvert.core.tensor import Tensor
from qconvert.models import anatomy
from qconvert.models.loading import check_mlx_layout

_CONV1D = re.compile(r"(^|\.)(c_attn|q_attn|c_proj|c_fc2?)\.weight$")
_KEY_OR_VALUE = re.compile(r"layers\.(\d{1,9})\.self_attn\.[kv]_proj")
_TOKEN_ROWS = ("embed_tokens.weight", "lm_head.weight")
_LAYER = re.compile(r"(?:layers|h)\.(\d{1,9})\.")


class Binder:
    def __init__(self, model: WorkingCopy, embeddings: Embeddings, adapter: Adapter, weight: float) -> None:
        self._model, self._embeddings, self._adapter, self._weight = model, embeddings, adapter, weight
        self._bound: set[str] = set()
        self._zero: list[str] = []
        self._dead: list[str] = []
        self._misfits: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {}  # the update's shape, and the weight's
        # GPT-2 and its kin keep weights as [in, out]; others use the same names for linear layers. `fan_in_fan_out`
        # cannot tell: PEFT overwrites it for each layer. A fused q, k and v always has more outputs than inputs.
        attention = (tensor for name, tensor in model.tensors.items() if name.endswith("c_attn.weight"))
        self._conv1d = any(tensor.rows < tensor.width for tensor in attention)

    def bind(self) -> None:
        model, adapter = self._model, self._adapter
        regrouping = experts.Regrouping(model, adapter)
        if adapter.lora_config.from_mlx and not all(saved.name.endswith(_TOKEN_ROWS) for saved in adapter.edits.saved):
            check_mlx_layout(model.config)  # whole tensors are in MLX's layout, which may shift norms or turn kernels
        for lora in tinker.fit_names(adapter.edits.loras, self._weight_of):
            name = self._embeddings.find(f"{lora.module}.weight") or model.find(f"{lora.module}.in_proj_weight")
            if self._is_dead(lora):
                self._dead.append(lora.module)
            elif name:
                self._bind_lora(name, lora)
            elif lora.magnitude or lora.bias or not regrouping.accept(lora.module, lora.factors):
                model.unmatched(lora.module, adapter)
        for name, factors in regrouping.bind():
            self._add(name, Term(factors, self._weight), zero=False)
        for name, factors, zero in experts.bind_parameters(model, adapter):
            self._add(name, Term(factors, self._weight), zero)
        self._check_shards()
        self._check_depth()
        if self._zero:
            message = f"`{adapter.label}` leaves {fold_names(self._zero)} unchanged: the updates are zero"
            if all(map(anatomy.is_in_tower, self._zero)):  # as after any training on text alone
                model.notes.append(message)
            else:
                warn(message)
        if self._dead:
            model.notes.append(f"the model never uses {fold_names(self._dead)}, so those updates are left out")

    def _weight_of(self, module: str) -> Tensor | None:
        names = self._model.names.matches(f"{module}.weight")
        return self._model.tensors[names[0]] if names else None

    def _bind_lora(self, name: str, lora: Lora) -> None:
        model, embeddings = self._model, self._embeddings
        if name in self._bound and not embeddings.is_copy(f"{lora.module}.weight"):
            model.fault(name, "adapter-ambiguous", "the adapter has two updates for {}", "save the adapter again")
        self._bound.add(name)
        if torchtune.is_export(self._adapter.config):
            lora = torchtune.as_trained(lora, model.tensors[name], model.text_config, self._adapter.place)
        factors, by_column, has = lora.factors, lora.by_column, model.tensors[name].shape
        if not lora.embedding and not lora.kernel and self._is_input_first(name, factors):
            factors, by_column = factors.transposed(), True
        if embeddings.has_token_rows(name) and factors.shape[1:] == has[1:] and factors.shape > has:
            raise unsaved_tokens(f"`{name}`", factors.shape[0], has[0])
        if (needed := (factors.shape[0], *lora.kernel) if lora.kernel else factors.shape) != has:
            model.misshapen(name, needed, self._adapter)
            self._misfits[name] = needed, has
            return
        if embeddings.is_copy(f"{lora.module}.weight") and not lora.zero:
            message = "LoRA on {} gives the encoder and the decoder different embeddings, and the model has only one"
            model.fault(lora.module, "adapter-tying", message, "train again with `trainable_token_indices` instead")
        if lora.embedding and (scale := missed_scale(model, self._adapter, name)) != 1:
            if lora.magnitude:
                raise missed_scale_refusal("DoRA")
            factors = factors.scaled(1 / scale)
        term = Term(factors, self._weight, lora.magnitude, by_column)
        self._add(name, term, lora.zero, lora.embedding)
        if lora.reaches_head and embeddings.tied and embeddings.head and name == embeddings.embedding:
            self._add(embeddings.head, term, lora.zero, lora.embedding)
        if lora.bias:
            self._add_bias(lora)

    def _add(self, name: str, term: Term, zero: bool, embedding: bool = False) -> None:
        tensor = self._model.tensors[name]
        if (term.factors.shape[:1], math.prod(term.factors.shape)) != (tensor.shape[:1], tensor.size):
            self._model.misshapen(name, term.factors.shape, self._adapter)  # one expert unlike the first
        elif zero and not term.magnitude:
            self._zero.append(name.removesuffix(".weight"))
        elif health.dwarfs(term.factors, tensor, embedding):
            message = f"training diverged: the update to {{}} is over {health.LARGEST_RATIO:g} times the base's weights"
            self._model.fault(name, "adapter-diverged", message, health.EARLIER_CHECKPOINT)
        elif term.weight:
            self._model.terms[name].append(term)

    def _add_bias(self, lora: Lora) -> None:
        model = self._model
        assert lora.bias
        if not (name := model.find(f"{lora.module}.bias")):
            message = "`lora_bias` trained a bias for {}, and the model has none there to add it to"
            hint = "serve it beside its base with PEFT, or train again without `lora_bias`"
            model.fault(lora.module, "adapter-unmergeable", message, hint)
        elif (bias := model.tensors[name]).shape != lora.bias.shape:
            model.misshapen(name, lora.bias.shape, self._adapter)
        else:
            model.tensors[name] = views.constant(bias.array() + self._weight * lora.bias.array(), bias.dtype)

    def _is_input_first(self, name: str, factors: LowRank) -> bool:
        if self._conv1d or not self._adapter.lora_config.fan_in_fan_out or "auto_map" not in self._model.config:
            return self._conv1d and bool(_CONV1D.search(name))
        # The model's own code may use Conv1D under any name, and QLoRA keeps the flag even where it is wrong.
        if factors.shape[-1] == factors.shape[-2]:
            message = "`fan_in_fan_out` is set, and nothing shows whether the model stores {} as [in, out]"
            hint = "if these are `nn.Linear` layers, set `fan_in_fan_out` to false in `adapter_config.json`"
            self._model.fault(name, "adapter-ambiguous", message, hint)
        return factors.shape != self._model.tensors[name].shape

    def _is_dead(self, lora: Lora) -> bool:
        """Gemma's last layers reuse earlier keys and values, and an encoder-decoder never calls `shared` itself."""
        shared = self._model.count("num_kv_shared_layers")
        if shared and (match := _KEY_OR_VALUE.fullmatch(self._model.names.plain(lora.module))):
            layers = self._model.count("num_hidden_layers")
            return layers - shared <= int(match[1]) < layers
        return self._embeddings.shared and lora.embedding and self._model.names.plain(lora.module) == "shared"

    def _check_shards(self) -> None:
        """Comes before the faults of shape, which would blame the base."""
        if count := health.shard_count(self._misfits.values(), len(self._bound)):
            found, expected = map(show_shape, next(iter(self._misfits.values())))
            message = (
                f"the adapter looks like one rank's shard of {count}: "
                f"it covers 1/{count} of the rows or columns of {fold_names(self._misfits)}"
            )
            hint = f"{GATHER_SHARDS}; if it was trained on one GPU, check that `{self._model.label}` is its base"
            raise refusal("adapter-partitioned", message, hint, expected=expected, found=found)

    def _check_depth(self) -> None:
        """A deeper model of the same width takes every update, and is still the wrong base."""
        model, settings = self._model, self._adapter.lora_config
        layers = model.count("num_hidden_layers") or model.count("n_layer")
        if not settings.every_layer or not layers:
            return
        depths = {name: int(match[1]) for name in self._bound if (match := _LAYER.match(model.names.plain(name)))}
        deepest = max(depths.values(), default=layers)
        for name in (name for name, depth in depths.items() if depth == deepest < layers - 1 and not self._dead):
            last = name.replace(f".{deepest}.", f".{layers - 1}.", 1)
            shared = model.count("num_kv_shared_layers") and _KEY_OR_VALUE.search(last)
            if last in model.tensors and not shared and not any(f"{m}." in last for m in settings.modules_to_save):
                message = "the adapter targets every layer, but ends before {}"
                hint = (
                    f"{model.base_hint(self._adapter)}; if layers were left out on purpose, set `layers_to_transform`"
                )
                model.fault(last, "adapter-layers", message, hint, f"{deepest + 1} layers", f"{layers} in the base")
