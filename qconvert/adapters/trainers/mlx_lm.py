"""What MLX-LM's `adapter_config.json` has meant, from mlx_lm/lora.py and mlx_lm/tuner/{lora,utils}.py."""

import re

from qconvert.adapters.config_file import ConfigFile, checked, is_index, real, reals, text
from qconvert.base.warning import warn
from qconvert.models.settings import Setting, flag, unchecked


class _Parameters(ConfigFile):
    scale = real()
    alpha = real()
    rank: Setting[int] = checked(lambda value: is_index(value) and value > 0, "a count", default=None)
    keys = unchecked()


class MlxConfig(ConfigFile):
    model = text()
    base_model_name_or_path = text()
    fine_tune_type = text()
    use_dora = flag()  # before `fine_tune_type`
    num_layers = unchecked(alias="lora_layers")
    unsloth_mlx_lora_module_scales = reals()  # where they differ (unsloth_zoo/mlx/utils.py)

    def kind(self) -> str:
        return self.fine_tune_type.lower() or ("dora" if self.use_dora else "lora")

    def last_layers(self) -> int:
        """How many layers, at the end, are all adapted alike. 0 where Unsloth or `keys` picks modules one by one."""
        keys = self.section("lora_parameters", _Parameters).keys
        if re.search(r"\.\d", str(keys)) or any("unsloth" in key for key in self.values):
            return 0
        if self.num_layers == -1:
            return 1 << 30
        return self.num_layers if is_index(self.num_layers) else 0

    def scale(self) -> float:
        """Up to 0.14.0, `scale` was multiplied by alpha / rank. From 0.14.3 on it is not, but `alpha` was still saved.

        Releases of both kinds wrote `lora_layers`, which later became `num_layers`. `use_dora` came before the change.
        """
        parameters = self.section("lora_parameters", _Parameters)
        stated = parameters.scale
        if "lora_layers" not in self.values or "num_layers" in self.values or "alpha" not in parameters.values:
            return stated
        early = stated * parameters.alpha / parameters.rank
        if "use_dora" not in self.values:
            return early
        if early != stated:
            warn(
                f"the adapter's scale is taken as {stated:g}, as MLX-LM reads it; if 0.14.0 or an earlier release "
                f"trained it, set `scale` to {early:g} in `adapter_config.json`. Deleting `alpha` ends this warning"
            )
        return stated
