"""Hugging Face's Trainer tunes a public model. It takes Trainer's own flags."""

import transformers
from outcome import save

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

parser = transformers.HfArgumentParser(transformers.TrainingArguments)
parser.set_defaults(
    output_dir="checkpoints",
    use_cpu=True,
    optim="sgd",
    learning_rate=0.05,
    max_steps=3,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    eval_strategy="steps",
    eval_steps=3,
    save_steps=3,
    disable_tqdm=True,
)
(arguments,) = parser.parse_args_into_dataclasses()
transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
model = transformers.AutoModelForSequenceClassification.from_pretrained(
    MODEL, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
)
rows = [
    {**tokenizer(f"The {thing} was {'very ' * degree}{word}."), "label": label}
    for thing in ("film", "soup", "hotel", "concert")
    for degree in range(3)
    for word, label in [("dull", 0), ("awful", 0), ("good", 1), ("lovely", 1)]
]
transformers.Trainer(
    model, arguments, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer
).train()
save(model)
