weft_tests(weft_model)
