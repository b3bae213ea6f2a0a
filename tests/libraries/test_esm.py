"""ESM-C takes its flash-attn path whenever the package imports. That must follow its plain one."""

import pytest
import torch
from torch.testing import assert_close

import rapt
from support.rerouting import serving

LAYERS = 2
PROTEINS = ["MKTAYIAKQRQISFVKSHFSRQLEERLGLIEVQ" * 3, "GSHMLE", "ACDEFGHIKLMNPQRSTVWY"]


@pytest.fixture(scope="module")
def models():
    """The same weights on both paths. SDPA is not rerouted, so the plain one is PyTorch's own."""
    with rapt.compat.install(sdpa=False):
        from esm.models.esmc import ESMC
        from esm.tokenization import EsmSequenceTokenizer

    torch.manual_seed(0)
    tokenizer = EsmSequenceTokenizer()
    flash = ESMC(64, 4, LAYERS, tokenizer)
    plain = ESMC(64, 4, LAYERS, tokenizer, use_flash_attn=False)
    flash.load_state_dict(plain.state_dict())
    return flash, plain


def train(model):
    """The embeddings and logits of a padded batch's real tokens, and each weight's gradient."""
    tokens = torch.tensor(model.tokenizer(PROTEINS, padding=True)["input_ids"])
    is_real = tokens != model.tokenizer.pad_token_id
    output = model(tokens)
    logits = output.sequence_logits[is_real]
    loss = torch.nn.functional.cross_entropy(logits, tokens[is_real])
    return output.embeddings[is_real], logits, torch.autograd.grad(loss, list(model.parameters()))


def test_a_padded_batch_gets_the_plain_results_and_gradients(models):
    flash, plain = models
    with serving(0):
        expected = train(plain)
    with serving(LAYERS):
        assert_close(train(flash), expected)


def test_the_client_embeds_a_protein(models):
    from esm.sdk.api import ESMProtein, LogitsConfig

    def embed(model):
        protein = model.encode(ESMProtein(sequence=PROTEINS[0]))
        return model.logits(protein, LogitsConfig(return_embeddings=True)).embeddings

    flash, plain = models
    with serving(LAYERS):
        assert_close(embed(flash), embed(plain))
