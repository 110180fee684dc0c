import jax
import matplotlib

# Before any test touches a device. An accelerator, where present, stays the default backend.
jax.config.update("jax_num_cpu_devices", 8)
# The tests' programs are tiny, so compiling them takes longer than running them.
jax.config.update("jax_disable_most_optimizations", True)
matplotlib.use("Agg")
