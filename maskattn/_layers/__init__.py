"""The Flax layers. `core` holds what NNX and Linen share; the others adapt it to each."""
