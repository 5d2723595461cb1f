"""ROUGE by the GPT-J reference's method: F-measures over stemmed words, averaged over the samples, in percent."""

from statistics import fmean

from nltk.tokenize.punkt import PunktSentenceTokenizer
from rouge_score.rouge_scorer import RougeScorer

KINDS = ["rouge1", "rouge2", "rougeL", "rougeLsum"]


def score(generated: list[str], references: list[str]) -> dict[str, float]:
    # Untrained, since Punkt's English model is a download.
    splitter = PunktSentenceTokenizer()
    scorer = RougeScorer(KINDS, use_stemmer=True)

    def by_sentence(text: str) -> str:
        return "\n".join(splitter.tokenize(text.strip()))

    summaries = [by_sentence(text) for text in generated]
    scores = [scorer.score(by_sentence(reference), it) for reference, it in zip(references, summaries, strict=True)]
    means = {kind: round(100 * fmean(it[kind].fmeasure for it in scores), 4) for kind in KINDS}
    return means | {"gen_len": sum(map(len, summaries)), "gen_num": len(summaries)}
