"""Use a vision model of transformers as the body of a `models.Encoder`. This is not in the paper."""

import copy
import inspect
import io
import math
from collections import OrderedDict
from contextlib import redirect_stderr
from typing import Any, cast

import torch
from torch import Tensor, nn


class HubNetwork(nn.Module):
    """The network is built when weights are first loaded.

    Its state dict has the names of the hub's files, which all versions of transformers read; module names change.
    """

    def __init__(self, arch: dict[str, Any]) -> None:
        super().__init__()
        import transformers  # optional

        self.arch = arch
        self.config = transformers.AutoConfig.for_model(**copy.deepcopy(arch))
        self.network_class = cast(Any, transformers.MODEL_MAPPING[type(self.config)])
        can_interpolate = "interpolate_pos_encoding" in inspect.signature(self.network_class.forward).parameters
        self.forward_options = {"interpolate_pos_encoding": True} if can_interpolate else {}

    def forward(self, x: Tensor) -> Any:
        options: dict[str, Any] = {"pixel_values": x[:, : getattr(self.config, "num_channels", 3)]}
        if self.config.model_type == "vit_mae":  # it sorts its patches by `noise`
            patch_count = (x.shape[-1] // self.config.patch_size) ** 2
            options["noise"] = torch.arange(patch_count, device=x.device).expand(len(x), -1)
        return self.network(**options, **self.forward_options)

    def build_network(self, name: str | None, **options: Any) -> tuple[Any, list[str]]:
        """Return the network from a repository or a `state_dict`, and the names of the weights that it lacks."""
        options |= self.arch.get("network_options", {}) | {"config": self.config, "dtype": torch.float32}
        with redirect_stderr(io.StringIO()):  # hides a progress bar
            network, report = self.network_class.from_pretrained(name, output_loading_info=True, **options)
        state = network.state_dict()  # its integer buffers are computed, and only some versions store them
        missing_names = sorted(name for name in report["missing_keys"] if state[name].is_floating_point())
        return network.train(self.training), missing_names

    def state_dict(self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:  # type: ignore[override]
        import transformers

        state = self.network.state_dict(keep_vars=keep_vars)
        positions = {value.data_ptr(): i for i, value in enumerate(state.values())}
        if not transformers.__version__.startswith("4."):  # version 4 has the hub's names
            state = transformers.core_model_loading.revert_weight_conversion(self.network, state)
        destination = OrderedDict() if destination is None else destination
        for name in sorted(state, key=lambda name: positions.get(state[name].data_ptr(), -1)):  # for a run's digest
            destination[prefix + name] = state[name]
        return destination

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:  # type: ignore[override]
        """Rename the weights in `state`, from which torch then loads `network`."""
        if weights := {name.removeprefix(prefix): state.pop(name) for name in list(state) if name.startswith(prefix)}:
            network, missing_names = self.build_network(None, state_dict=weights)
            if missing_names and missing_names[0].startswith("vision_model."):  # newer versions omit CLIP's prefix
                weights = {f"vision_model.{name}": value for name, value in weights.items()}
                network, missing_names = self.build_network(None, state_dict=weights)
            if missing_names:
                raise ValueError(f"it lacks the weight {missing_names[0]} of a {self.config.model_type} model")
            self.network: Any = getattr(self, "network", network)
            state.update(network.state_dict(prefix=f"{prefix}network."))


def pool_output(output: Any) -> Tensor:
    """Return the pooler's output, or else the class token, or else the mean over the image."""
    if getattr(output, "pooler_output", None) is not None:
        return output.pooler_output.flatten(1)
    h = output.last_hidden_state
    if h.ndim == 4:
        return h.mean((2, 3))
    has_class_token = math.isqrt(h.shape[1]) ** 2 != h.shape[1]
    return h[:, 0] if has_class_token else h.mean(1)


def migrate_v2_weights(saved: dict[str, Any]) -> None:
    """Version 2 stored a DINOv2 under the module names of whichever transformers was installed. Restore the hub's."""
    saved["arch"]["feature_width"] = saved["arch"].get("hidden_size", 768)
    renames = {"q_proj": "attention.query", "k_proj": "attention.key", "v_proj": "attention.value"}
    renames |= {"o_proj": "output.dense", "down_proj": "weights_out", "gate_proj": "weights_in"}
    for state in (saved["state_dict"], saved.get("best", {}).get("weights", {})):
        for name in [name for name in state if ".gate_proj." in name]:
            state[name] = torch.cat([state[name], state.pop(name.replace(".gate_proj.", ".up_proj."))])
        for name in list(state):
            state[".".join(renames.get(part, part) for part in name.split("."))] = state.pop(name)
