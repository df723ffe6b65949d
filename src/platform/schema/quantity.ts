import { Refusal } from "../util/errors.ts";
import { quote } from "../util/escape.ts";

const prefixes = ["K", "M", "G", "T", "P", "E"];
const multipliers = new Map<string, bigint>([
  ["", 1n],
  ...prefixes.map((prefix, at) => [`${prefix}i`, 1024n ** BigInt(at + 1)] as const),
  ...prefixes.map((prefix, at) => [prefix.replace("K", "k"), 1000n ** BigInt(at + 1)] as const),
]);

/** Bytes from a Kubernetes quantity, rounded up as Kubernetes does. "m" (thousandths) is a slip, and refused. */
export function parseQuantity(text: string): number {
  const [, whole = "", fraction = "", exponent = "0", suffix = ""] =
    /^\+?(\d*)(?:\.(\d*))?(?:[eE]\+?(\d{1,2})|([A-Za-z]*))$/.exec(text) ?? [];
  const multiplier = multipliers.get(suffix);
  if (!multiplier || whole + fraction === "") {
    throw new Refusal("invalid-request", `limitBytes: ${quote(text)} is not a size`, {
      remedy: "give bytes, or a quantity such as 500M or 10Gi",
    });
  }
  const scaled = BigInt(whole + fraction) * multiplier * 10n ** BigInt(exponent);
  const divisor = 10n ** BigInt(fraction.length);
  return checkedLimit(Number((scaled + divisor - 1n) / divisor));
}

/** The kernel rounds a limit up, and the result must still be exact in JSON. */
export function checkedLimit(bytes: number): number {
  if (bytes > 2 ** 52) throw new Refusal("invalid-request", "limitBytes: must be at most 4Pi");
  return bytes;
}
