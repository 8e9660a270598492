"""More libraries, each with a pretrained model in bfloat16. `make test-libraries` installs them."""

import shutil
import subprocess

import pytest
import torch
from scipy.io import wavfile
from scipy.signal import resample_poly

from support import reset_accelerate

pytestmark = [pytest.mark.whole_lane, pytest.mark.optimized]

DECODER = "distilbert/distilgpt2"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
QUESTIONS = ["The sea is", "In winter the nights are", "Bread is made of", "A week has"]
ANSWERS = [" salty.", " long and cold.", " flour and water.", " seven days."]
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def losses_on_both(new_trainer, folder):
    """`new_trainer(options)` gets the arguments that all of transformers' trainers take."""

    def losses(use_cpu):
        options = {
            "output_dir": str(folder),
            "max_steps": 3,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": [],
            "learning_rate": 1e-5,
            "bf16": not use_cpu,
            "use_cpu": use_cpu,
        }
        trainer = new_trainer(options)
        trainer.train()
        assert trainer.model.device.type == ("cpu" if use_cpu else "tpu")
        reset_accelerate()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    return losses(use_cpu=False), losses(use_cpu=True)


def assert_learns_alike(ours, theirs):
    assert ours[-1] < ours[0]
    # bfloat16 keeps only two or three digits of each logit.
    assert ours == pytest.approx(theirs, rel=0.05)


def dataset(**columns):
    from datasets import Dataset

    return Dataset.from_dict(columns)


def decoder():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(DECODER, **NO_DROPOUT)


def test_trl_fine_tunes(tmp_path):
    from trl import SFTConfig, SFTTrainer

    def trainer(options):
        rows = dataset(prompt=QUESTIONS, completion=ANSWERS)
        return SFTTrainer(decoder(), SFTConfig(**options), train_dataset=rows)

    assert_learns_alike(*losses_on_both(trainer, tmp_path))


def test_trl_learns_preferences(tmp_path):
    from trl import DPOConfig, DPOTrainer

    def trainer(options):
        rows = dataset(prompt=QUESTIONS, chosen=ANSWERS, rejected=ANSWERS[::-1])
        return DPOTrainer(decoder(), decoder(), DPOConfig(**options), train_dataset=rows)

    assert_learns_alike(*losses_on_both(trainer, tmp_path))


def test_sentence_transformers_encodes():
    from sentence_transformers import SentenceTransformer

    ours = SentenceTransformer(ENCODER, device="tpu", model_kwargs={"dtype": torch.bfloat16})
    embeddings = ours.encode(QUESTIONS + ANSWERS, batch_size=3, convert_to_tensor=True)
    expected = SentenceTransformer(ENCODER, device="cpu").encode(QUESTIONS + ANSWERS)
    assert embeddings.is_tpu
    assert torch.cosine_similarity(embeddings.cpu().float(), torch.tensor(expected)).min() > 0.999


def test_sentence_transformers_trains(tmp_path):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    def trainer(options):
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        model = st.SentenceTransformer(ENCODER, device="cpu", config_kwargs=no_dropout)
        return st.SentenceTransformerTrainer(
            model,
            st.SentenceTransformerTrainingArguments(**options),
            train_dataset=dataset(anchor=QUESTIONS, positive=ANSWERS[::-1]),
            loss=MultipleNegativesRankingLoss(model),
        )

    assert_learns_alike(*losses_on_both(trainer, tmp_path))


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng to speak")
def test_whisper_transcribes(tmp_path):
    from transformers import pipeline

    sentence = "the weather is very cold today"
    subprocess.run(["espeak-ng", "-s", "130", "-w", tmp_path / "speech.wav", sentence], check=True)
    rate, samples = wavfile.read(tmp_path / "speech.wav")
    speech = resample_poly(samples / 2**15, 16_000, rate)

    def heard(device, dtype):
        task, options = "automatic-speech-recognition", {"language": "en", "num_beams": 1}
        transcribe = pipeline(task, "openai/whisper-tiny", device=device, dtype=dtype)
        assert transcribe.model.device.type == device
        return transcribe(speech, generate_kwargs=options)["text"]

    ours, theirs = heard("tpu", torch.bfloat16), heard("cpu", torch.float32)
    assert ours == theirs and "very cold today" in ours, (ours, theirs)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_fabric_fine_tunes(precision):
    from lightning import Fabric
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(DECODER, pad_token="<|endoftext|>")
    batch = dict(tokenizer(QUESTIONS, ANSWERS, padding=True, return_tensors="pt"))
    batch["labels"] = batch["input_ids"].where(batch["attention_mask"].bool(), -100)

    def losses(fabric):
        model, found = decoder().train(), []
        # The steps must be large enough to change a bfloat16 weight.
        model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 2e-4))
        for _ in range(3):
            optimizer.zero_grad()
            loss = model(**fabric.to_device(batch)).loss
            fabric.backward(loss)
            optimizer.step()
            found.append(loss.item())
        assert loss.device.type == fabric.device.type
        return found

    ours = Fabric(accelerator="tpu", precision=precision)
    assert ours.device.type == "tpu"
    assert_learns_alike(losses(ours), losses(Fabric(accelerator="cpu", precision=precision)))


def test_lm_eval_scores_on_the_device():
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    def scores(device, dtype):
        model = HFLM(DECODER, device=device, dtype=dtype, batch_size=2)
        assert model.model.device.type == device
        pairs = zip(QUESTIONS, ANSWERS, strict=True)
        requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
        return [score for score, _ in model.loglikelihood(requests)]

    assert scores("tpu", "bfloat16") == pytest.approx(scores("cpu", "float32"), rel=0.05)
