"""Arrange stored variants as results show them: by method, with their settings as grid columns."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from bothways.methods.function_results import split_qualified_term
from bothways.report.metadata import Metadata
from bothways.study.definition.specification import StudySpecification
from bothways.study.definition.variants import MethodCell, get_columns_key
from bothways.study.results.sources import ReplicateSource
from bothways.study.storage.chunks import (
    ChunkSpan,
    ResultChunk,
    collect_terms,
    join_chunks,
    select_spans,
)


@dataclass(frozen=True)
class OutputMethod:
    """A method in the results: the study's method `name`, or the `member` that it returns."""

    name: str
    member: str = ""

    def select_terms(self, terms: Iterable[str]) -> tuple[str, ...]:
        return tuple(term for term in terms if split_qualified_term(term)[0] == self.member) or (
            "",
        )

    def select_results(self, chunk: ResultChunk) -> ResultChunk:
        terms = self.select_terms(chunk.terms)
        selected = join_chunks([chunk], terms, range(chunk.start, chunk.stop))
        return replace(selected, terms=tuple(split_qualified_term(term)[1] for term in terms))

    def select_span(self, span: ChunkSpan) -> ChunkSpan:
        if (terms := self.select_terms(span.terms)) == span.terms and not self.member:
            return span
        terms = tuple(split_qualified_term(term)[1] for term in terms)
        return ChunkSpan(span.start, span.stop, terms, partial(self._load_results, span))

    def _load_results(self, span: ChunkSpan) -> ResultChunk:
        return self.select_results(span.load_chunk())


class ResultLayout:
    """Maps variants to the method cells and the methods of the results.

    `variants` holds each label's name and columns, and `terms_by_label` the terms that it returned.

    Attributes
    ----------
    labels_by_method_cell : list of dict
        For each of `method_cells`, the label of each method's variant, by name.
    outputs : dict
        The methods of the results, by the label that they show.
    """

    def __init__(
        self,
        variants: Mapping[str, tuple[str, Mapping[str, Any]]],
        method_cells: Sequence[MethodCell],
        terms_by_label: Mapping[str, Sequence[str]],
    ) -> None:
        self.method_cells = method_cells
        self.labels_by_method_cell: list[dict[str, str]] = []
        labels_by_key: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for label, (name, columns) in variants.items():
            labels_by_key[get_columns_key(columns)][name] = label
        # Where cells have different keys, the variant with the most columns is the cell's own.
        key_sets = sorted({frozenset(columns) for _, columns in variants.values()}, key=len)
        for cell in method_cells:
            subsets = ({key: cell[key] for key in keys} for keys in key_sets if keys <= cell.keys())
            self.labels_by_method_cell.append(
                {
                    k: v
                    for subset in subsets
                    for k, v in labels_by_key[get_columns_key(subset)].items()
                }
            )
        outputs = dict.fromkeys(
            OutputMethod(name, split_qualified_term(term)[0])
            for label, (name, _) in variants.items()
            for term in terms_by_label[label]
            if term
        )
        names = list(dict.fromkeys(name for name, _ in variants.values()))
        outputs |= {OutputMethod(name): None for name in set(names) - {o.name for o in outputs}}
        short_labels = [output.member or output.name for output in outputs]
        self.outputs: dict[str, OutputMethod] = {}
        for output in sorted(outputs, key=lambda output: names.index(output.name)):
            is_ambiguous = output.member and short_labels.count(output.member) > 1
            label = f"{output.name}.{output.member}" if is_ambiguous else output.member
            self.outputs[label or output.name] = output

    @classmethod
    def from_specification(
        cls, specification: StudySpecification, terms_by_label: Mapping[str, Sequence[str]]
    ) -> ResultLayout:
        variants = {label: (v.name, v.columns) for label, v in specification.variants.items()}
        return cls(variants, specification.method_cells, terms_by_label)

    def expand_cells(self, cells: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Return the labels of each of `cells` with those of each method cell."""
        return [{**cell, **method_cell} for cell in cells for method_cell in self.method_cells]

    def relabel_metadata(self, metadata: Metadata) -> Metadata:
        """Return `metadata`, whose methods are keyed by name, with the labels of the results."""
        return replace(
            metadata,
            methods={label: metadata.methods[o.name] for label, o in self.outputs.items()},
            schools={label: metadata.schools[o.name] for label, o in self.outputs.items()},
        )

    def build_source(
        self,
        replicates_by_cell: Mapping[str, range],
        spans: Mapping[tuple[str, str], list[ChunkSpan]],
        paired: bool = True,
    ) -> ReplicateSource:
        """Return the source whose cells are those of `expand_cells`."""
        reps, output_spans = list[int](), {}
        for cell_key, replicates in replicates_by_cell.items():
            for labels in self.labels_by_method_cell:
                for shown_label, output in self.outputs.items():
                    group = select_spans(
                        spans.get((cell_key, labels.get(output.name, "")), ()), replicates
                    )
                    output_spans[str(len(reps)), shown_label] = list(map(output.select_span, group))
                reps.append(replicates.stop)
        cell_keys = list(map(str, range(len(reps))))
        return ReplicateSource(cell_keys, list(self.outputs), reps, output_spans, paired)


def collect_terms_by_label(
    cell_keys: Iterable[str],
    labels: Iterable[str],
    spans: Mapping[tuple[str, str], list[ChunkSpan]],
) -> dict[str, Sequence[str]]:
    """Return each label's terms, in the order of the cells and their replicates."""
    cell_keys = list(cell_keys)
    return {
        label: collect_terms(
            [
                s
                for key in cell_keys
                for s in sorted(spans.get((key, label), ()), key=lambda s: s.start)
            ]
        )
        for label in labels
    }
