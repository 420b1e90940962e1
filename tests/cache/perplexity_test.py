"""SmolLM2-135M over quantised caches, with no calibration. It needs the `examples` extra."""

import jax
import jax.numpy as jnp
import pytest
from absl.testing import absltest
from flax import nnx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE = """\
The ferry left the harbour a little after six, when the tide had risen far enough to cover the bar.
There were only nine passengers that morning, and most of them went straight below to the saloon,
where a steward was setting out cups. Marta stayed on deck. She had not been back to the island for
fourteen years, and she wanted to see it come up out of the water as she remembered it: first the
lighthouse, then the long grey shoulder of the hill, and last of all the row of houses on the quay.

Her uncle had kept the weather station there. Three times a day, in every season, he had walked up
the path behind the church to read the thermometers and empty the rain gauge, and had written the
figures in a ledger with a green cloth cover. When he died, the ledgers went into the loft of the
school, and nobody thought of them again until a letter came from the university. It seemed that no
other record from that part of the coast went back so far without a gap. Somebody would have to
photograph every page, and the letter asked whether the family had any objection.

The work turned out to be slower than she had expected. The paper was damp, and each volume had to
be dried for two days before it could be opened safely. Some of the ink had faded to the colour of
weak tea. Her uncle had also invented a number of signs of his own, a circle for fog and a cross for
thunder, and a small hook whose meaning she could not guess until she noticed that it appeared only
in April and September. It marked the days on which the geese had passed over.

In the evenings she typed the figures into a table and drew them as a graph. The winters had grown
milder by about one and a half degrees since 1958, which surprised nobody in the village. The rain
was more interesting. The total for a year had hardly changed, but it now fell on fewer days, so
that the storms were heavier and the dry spells longer. The farmer who rented the north field said
that he could have told her so for nothing, and then asked whether he might have a copy of it.

By the end of August she had finished forty-one of the fifty-two books. The school was about to open
again, and the teacher needed the room. Marta packed the rest in boxes, wrote the dates on the lids,
and carried them down to the quay. On the last morning she climbed the path behind the church. The
white wooden screen was still standing, though its door hung by one hinge. She looked at her watch,
took a pencil from her pocket, and wrote down the direction of the wind.
"""


def perplexities(text, dtypes):
    """Of `text` as one step, in which every query reads its keys and values from the cache."""
    tokenizers = pytest.importorskip("tokenizers", reason='pip install ".[examples]"')
    from examples import finetune

    tokenizer = tokenizers.Tokenizer.from_file(finetune.hf_hub_download(MODEL, "tokenizer.json"))
    tokens, model = jnp.array(tokenizer.encode(text).ids), finetune.load_model(MODEL, jnp.float32)
    step = nnx.jit(lambda model, tokens: model(tokens, decode=True))
    for dtype in dtypes:
        model.blocks.attention.init_cache((len(tokens), model.embed.features), dtype)
        log_p = jax.nn.log_softmax(step(model, tokens[:-1]))
        yield float(jnp.exp(-jnp.take_along_axis(log_p, tokens[1:, None], -1).mean()))


@pytest.mark.slow
@pytest.mark.optimised
class PerplexityTest(absltest.TestCase):
    def test_int8_is_within_a_percent_of_float32(self):
        exact, int8, fp8 = perplexities(PAGE, (jnp.float32, jnp.int8, jnp.float8_e4m3fn))
        print(f"Perplexity: float32 {exact:.3f}, int8 {int8:.3f}, FP8 {fp8:.3f}")
        self.assertLess(exact, 50)  # The model has loaded: chance is 49,152.
        self.assertNotEqual(int8, exact)
        self.assertAlmostEqual(int8 / exact, 1, delta=0.01)


if __name__ == "__main__":
    absltest.main()
