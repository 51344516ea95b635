"""Estimators of TabPFN and TabICL with random weights, and tables for them."""

import dataclasses

import numpy as np
import torch

TINY = {
    "tabpfn": {"embed_dim": 32, "dist_embed_num_blocks": 1, "feat_agg_num_blocks": 1}
    | {"dist_embed_num_heads": 2, "feat_agg_num_heads": 2, "nlayers": 2, "icl_num_heads": 4},
    "tabicl": {"embed_dim": 32, "col_num_blocks": 1, "row_num_blocks": 1, "col_nhead": 2}
    | {"row_nhead": 2, "icl_num_blocks": 2, "icl_nhead": 2},
}


def table(rows, columns=10, seed=0):
    features = np.random.default_rng(seed).normal(size=(rows, columns))
    return features, (features[:, 0] * features[:, 1] + features[:, 2] > 0).astype(int)


def awake(network):
    """Both libraries start their blocks' outputs at zero, which would hide attention."""
    with torch.no_grad():
        for weight in network.parameters():
            if weight.ndim == 2 and not weight.any():
                weight.normal_(std=0.5 * weight.shape[1] ** -0.5)
    return network.eval()


def tabicl(folder, config, **options):
    from tabicl import TabICLClassifier
    from tabicl._model.tabicl import TabICL

    path = folder / "tabicl.ckpt"
    if not path.exists():
        torch.save({"config": config, "state_dict": awake(TabICL(**config)).state_dict()}, path)
    return TabICLClassifier(
        model_path=path, allow_auto_download=False, n_estimators=1, device="cpu", **options
    )


def tabpfn(folder, config, **options):
    from tabpfn import TabPFNClassifier
    from tabpfn.architectures import tabpfn_v3_5 as architecture
    from tabpfn.constants import ModelVersion
    from tabpfn.inference_config import InferenceConfig

    path = folder / "tabpfn.ckpt"
    if not path.exists():
        config = config | {"max_num_classes": 10, "num_buckets": 100}
        network = awake(architecture.get_architecture(architecture.parse_config(config)[0]))
        inference = InferenceConfig.get_default("multiclass", ModelVersion.V2_5)
        stored = {"architecture_name": "tabpfn_v3_5", "config": config}
        stored |= {"inference_config": dataclasses.asdict(inference)}
        torch.save(stored | {"state_dict": network.state_dict()}, path)
    return TabPFNClassifier(
        model_path=path, n_estimators=1, device="cpu", ignore_pretraining_limits=True, **options
    )


BUILDERS = {"tabpfn": tabpfn, "tabicl": tabicl}
