"""What holds a reply to a form: grammars, and the masks of tokens that follow from them."""
