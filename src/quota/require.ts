import { realpath } from "node:fs/promises";
import { dirname } from "node:path";
import { withRoot } from "../tree/root.ts";
import { Refusal } from "../util/errors.ts";
import { quote } from "../util/escape.ts";
import { splitPattern } from "../util/paths.ts";
import { type QuotaSupport, quotaSupport } from "./support.ts";

/** For `quota.mode: require`: each pattern must start on a filesystem that counts projects. */
export async function requireQuotas(patterns: readonly string[]): Promise<void> {
  for (const prefix of new Set(patterns.map((pattern) => splitPattern(pattern).fixedPrefix))) {
    const { counting, reason } = await supportAtOrAbove(prefix);
    if (counting) continue;
    throw new Refusal(
      "unsupported",
      `quota.mode is require, but at ${quote(prefix)} ${reason}. With quota.mode: auto, volumes there are walked`,
    );
  }
}

/** kubelet may not have made its directories yet. */
async function supportAtOrAbove(path: string): Promise<QuotaSupport> {
  const real = await realpath(path).catch(() => undefined);
  return real ? withRoot(real, quotaSupport) : supportAtOrAbove(dirname(path));
}
