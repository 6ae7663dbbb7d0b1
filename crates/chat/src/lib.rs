//! Messages to tokens and back: the tokenizer and chat templates.
