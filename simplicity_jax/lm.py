"""Pretrained language models, from a name on the Hugging Face hub or from a folder.

Loading models and text needs the `lm` extra.
"""

from simplicity_jax._src.lm.decoder import embed, loss, next_logits, token_losses
from simplicity_jax._src.lm.loading import load
from simplicity_jax._src.lm.recording import record_losses
from simplicity_jax._src.lm.text import sequences

__all__ = ["embed", "load", "loss", "next_logits", "record_losses", "sequences", "token_losses"]
