// The grammar of native/ops/label.cc, for the config, which is read without the addon.

const number = String.raw`(?:0|[1-9]\d{0,3})`;
const span = String.raw`c${number}(?:\.c${number})?`;
const level = `s${number}(?::${span}(?:,${span})*)?`;
const label = new RegExp(String.raw`^(?:[A-Za-z][\w.-]*:){3}(${level})(?:-(${level}))?$`);
const highest = 1023;

const numbersIn = (text: string): number[] => text.match(/\d+/g)?.map(Number) ?? [];

function readLevel(text: string): { sensitivity: number; categories: Set<number> } | undefined {
  const [sensitivity = 0, ...rest] = numbersIn(text);
  if (Math.max(sensitivity, ...rest) > highest) return undefined;
  const categories = new Set<number>();
  for (const [first = 0, last] of text.split(/[:,]/).slice(1).map(numbersIn)) {
    if (last !== undefined && last <= first) return undefined;
    for (let category = first; category <= (last ?? first); category++) categories.add(category);
  }
  return { sensitivity, categories };
}

export function isLabel(text: string): boolean {
  const [, lowText, highText = lowText] = label.exec(text) ?? [];
  const [low, high] = [lowText, highText].map((one) => (one ? readLevel(one) : undefined));
  if (!low || !high || high.sensitivity < low.sensitivity) return false;
  return [...low.categories].every((category) => high.categories.has(category));
}
