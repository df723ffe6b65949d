import { wrap } from "../../../platform/util/wrap.ts";

/** Columns two spaces apart; those in `right` are aligned to the right. The last is never padded. */
export function table(rows: string[][], right: number[] = []): string[] {
  const widths = (rows[0] ?? []).map((_, at) =>
    rows.reduce((most, row) => Math.max(most, row[at]?.length ?? 0), 0),
  );
  const pad = (cell: string, at: number): string =>
    right.includes(at) ? cell.padStart(widths[at] ?? 0) : cell.padEnd(widths[at] ?? 0);
  return rows.map((row) => row.map(pad).join("  ").trimEnd());
}

export const paragraphs = (parts: (string | false | undefined)[]): string =>
  parts.filter(Boolean).join("\n\n");

/** A line for each fact that has a value, with the values below one another. */
export function factLines(facts: Record<string, string | undefined>): string[] {
  const indent = " ".repeat(Math.max(...Object.keys(facts).map((name) => name.length)) + 2);
  return Object.entries(facts).flatMap(([name, value]) =>
    value ? `${name}:`.padEnd(indent.length) + wrap(value, 80, indent) : [],
  );
}
