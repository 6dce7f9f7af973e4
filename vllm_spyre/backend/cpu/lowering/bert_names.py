"""Shows a DistilBERT's modules under the names that BERT gives them. The two compute alike."""

from types import SimpleNamespace as Names
from typing import Any

import torch


def in_bert_names(model: Any) -> Any:
    """Any other model is returned as it is."""
    if type(model).__name__ != "DistilBertModel":
        return model
    config, tables = model.config, model.embeddings
    no_types = Names(weight=torch.zeros_like(tables.word_embeddings.weight[:1]))
    return Names(
        config=Names(
            hidden_size=config.dim, num_attention_heads=config.n_heads, hidden_act=config.activation
        ),
        embeddings=Names(**dict(tables.named_children()), token_type_embeddings=no_types),
        encoder=Names(layer=[_layer(block) for block in model.transformer.layer]),
    )


def _layer(block: Any) -> Names:
    own = block.attention
    return Names(
        attention=Names(
            self=Names(query=own.q_lin, key=own.k_lin, value=own.v_lin),
            output=Names(dense=own.out_lin, LayerNorm=block.sa_layer_norm),
        ),
        intermediate=Names(dense=block.ffn.lin1),
        output=Names(dense=block.ffn.lin2, LayerNorm=block.output_layer_norm),
    )
