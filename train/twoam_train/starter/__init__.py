"""The starter's recipe: a scripted teacher, its demonstrations, their labels, and a tokenizer."""
