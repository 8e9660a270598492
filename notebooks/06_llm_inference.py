# ruff: noqa: F401

import marimo

__generated_with = "0.26.1"
app = marimo.App()


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # LLM inference

    Generate text with a pretrained model from transformers.

    The only change from the CPU is `device_map="tpu"`. This model has Llama's architecture and 135
    million parameters.
    """)


@app.cell
def _():
    import time

    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import torch_tpu

    _name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(_name)
    model = AutoModelForCausalLM.from_pretrained(_name, dtype=torch.float32, device_map="tpu")
    return model, time, tokenizer, torch


@app.cell
def _(model, time, tokenizer, torch):
    def ask(question):
        turns = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, return_tensors="pt"
        )
        start = time.perf_counter()
        output = model.generate(**inputs.to("tpu"), max_new_tokens=16, do_sample=False)
        answer = output[0, inputs["input_ids"].shape[1] :].tolist()
        print(tokenizer.decode(answer, skip_special_tokens=True))
        print(f"({len(answer) / (time.perf_counter() - start):.1f} tokens a second)")

    for _ in range(3):
        ask("What is the capital of France?")
    print(torch.tpu.memory_summary())


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    The first calls are slower, because they compile. The key-value cache grows with each token, but
    it grows inside a padded buffer, so later tokens reuse the programs of earlier ones.

    If you pass `cache_implementation="static"`, transformers applies `torch.compile` to the
    decoding step, which saves Python's time for each token. `examples/llama.py` does the same in
    plain PyTorch, with streaming and batches.
    """)


@app.cell(hide_code=True)
def _():
    import marimo as mo

    return (mo,)


if __name__ == "__main__":
    app.run()
