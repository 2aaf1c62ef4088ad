"""Every comparison method at a size for tests. Each passes through all its phases in four steps."""

_ADVERSARIAL = {"width": 16, "discriminator_width": 16}
_FEW_SHOT = {"data.shots": 2, "data.validation_shots": 0}


def _own(method, **settings):
    return {"method": method} | {f"{method}.{key}": value for key, value in settings.items()}


# Dropout is off, since it differs from rank to rank.
BASELINES = {
    "cbm": _own("cbm"),
    "cem": _own("cem", randint=0.5),
    "dann": _own("dann", **_ADVERSARIAL),
    "dann_concepts": _own("dann_concepts", **_ADVERSARIAL),
    "gradient_harmonization": _own("gradient_harmonization", variant="gh++", **_ADVERSARIAL),
    "harmonised": _own("concept_uda", harmonise="gh", tau=5),
    "mcd": _own("mcd", width=16, dropout=0, backbone_updates=2),
    "srdc": _own("srdc", width=16, epochs=2),
    "utep": _own("utep", dropout=0, epochs=2, **_ADVERSARIAL),
    "senn": _own("senn", lambda_robustness=0.01) | _FEW_SHOT,
    "disenn": _own("disenn", autoencoder_share=0.2) | _FEW_SHOT,
    "botcl": _own("botcl", concepts=4, classifier_share=0.2) | _FEW_SHOT,
    "unsupervised_cbm": _own("unsupervised_cbm", width=16) | _FEW_SHOT,
    "pcbm": _own("pcbm", examples=8),
    "conda": _own("conda", examples=8, source_share=0.5, stage_updates=2, residual_concepts=2),
}
UNDER_ZERO = ("cbm", "cem", "dann", "dann_concepts", "utep")


def baseline(settings):
    """Without batch statistics, so that two ranks can equal one process."""
    shared = {"network.batch_norm": "frozen", "network.std": 0.02, "optim.name": "sgd", "optim.lr": 0.003, "steps": 4}
    return shared | settings
