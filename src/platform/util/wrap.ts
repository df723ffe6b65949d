/** Breaks text between words to fit `width`, with `indent` before each later line. A long word stays whole. */
export function wrap(text: string, width: number, indent = ""): string {
  const piece = new RegExp(`\\S.{0,${Math.max(width - indent.length - 1, 0)}}(?= |$)|\\S+`, "g");
  return (text.match(piece) ?? []).join(`\n${indent}`);
}
