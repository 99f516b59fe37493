"""Live OmegaConf configs, which are saved and restored as their values."""

from __future__ import annotations

import sys
from typing import Any

from loadstone._trees.values import is_instance


def is_config(node: Any) -> bool:
    return is_instance(node, "omegaconf", "Container")


def values_of(config: Any) -> Any:
    """Plain dicts and lists. A value that is unset, or cannot be resolved, stays as it is typed."""
    omegaconf = sys.modules["omegaconf"]
    typed = omegaconf.OmegaConf.to_container(config, resolve=False)
    if not isinstance(typed, dict | list):
        return typed
    for key in list(typed) if isinstance(typed, dict) else range(len(typed)):
        try:
            value = config[key]
        except omegaconf.errors.OmegaConfBaseException:
            continue
        typed[key] = values_of(value) if is_config(value) else value
    return typed


def update(config: Any, values: Any) -> Any:
    """Give the config those values in place. Interpolations stay wherever they yield them."""
    omegaconf = sys.modules["omegaconf"]
    for interpolations in (False, True):  # what they refer to must be set first
        _update(omegaconf, config, values, interpolations)
    return config


def _update(omegaconf: Any, config: Any, values: Any, interpolations: bool) -> None:
    current = values_of(config)
    with omegaconf.read_write(config), omegaconf.open_dict(config):
        if isinstance(values, dict):
            for key in current.keys() - values.keys():
                del config[key]
        elif len(values) != len(current):
            config[:] = values
            return
        for key, value in values.items() if isinstance(values, dict) else enumerate(values):
            if isinstance(current, dict) and key not in current:
                config[key] = value
            elif current[key] == value:
                continue
            elif omegaconf.OmegaConf.is_interpolation(config, key):
                if interpolations:
                    config[key] = value
            elif isinstance(value, dict | list) and type(value) is type(current[key]):
                _update(omegaconf, config[key], value, interpolations)
            else:
                config[key] = value
