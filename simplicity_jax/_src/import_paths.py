"""Module paths that programs written against release 0.1 import."""

import importlib
import sys
import types

_MODULES = {
    "cli": "cli.main",
    "storage": "toolkit.storage",
    "tracking": "toolkit.tracking",
    **{f"degree.{name}": f"degree.{name}" for name in ("measure", "penalty", "result")},
    **{f"llc.{name}": f"llc.{name}" for name in ("estimator", "reference", "target")},
    **{f"llc.{name}": f"objective.{name}" for name in ("data", "masks", "packing", "passes")},
    **{f"llc.{name}": f"llc.judging.{name}" for name in ("diagnostics", "result", "status")},
    **{
        f"llc.{name}": f"llc.chains.{name}"
        for name in ("checkpoint", "inspection", "layout", "schedule")
    },
    **{
        f"llc.{name}": f"llc.analyses.{name}"
        for name in ("influence", "numpyro_models", "refined", "sensitivity", "volume")
    },
    "llc.chain": "llc.chains.moves",
    "llc.drivers": "llc.chains.loop",
    "llc.loss": "objective.objective",
}


def register(package: types.ModuleType) -> None:
    root = package.__name__
    modules = {name: types.ModuleType(f"{root}.{name}") for name in ("degree", "llc")}
    for name in ("EDResult", "degree_penalty", "effective_degree", "sine_ramp"):
        setattr(modules["degree"], name, getattr(package, name))
    modules |= {old: importlib.import_module(f"{root}._src.{new}") for old, new in _MODULES.items()}
    for path, module in modules.items():
        parent, _, name = path.rpartition(".")
        setattr(modules.get(parent, package), name, module)
        sys.modules[f"{root}.{path}"] = module
