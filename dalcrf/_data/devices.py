"""The device that a call from the host runs on."""

import jax


def current_device() -> jax.Device:  # type: ignore[valid-type]
    """Return the device that new arrays go to."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]
