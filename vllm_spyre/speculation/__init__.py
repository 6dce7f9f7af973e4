"""Guesses each request's next tokens, which the target model then checks as extra decode rows.

A draft is accepted only if it is the token that the sampler chooses at its row. So nothing here can
change an answer.
"""
