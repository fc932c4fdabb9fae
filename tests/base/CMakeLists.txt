weft_tests(weft_base)
