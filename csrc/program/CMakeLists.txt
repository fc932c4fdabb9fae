weft_layer(program weft_backend)
