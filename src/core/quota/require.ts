import { dirname } from "node:path";
import { quotaAddon } from "../../platform/native/quota.ts";
import type { Opener } from "../../platform/tree/opener.ts";
import { errnoOf, Refusal } from "../../platform/util/errors.ts";
import { quote } from "../../platform/util/escape.ts";
import { splitPattern } from "../../platform/util/paths.ts";
import { type QuotaSupport, quotaSupport } from "./support.ts";

/** For `quota.mode: require`: each pattern must start on a filesystem that counts projects. */
export async function requireQuotas(opener: Opener, patterns: readonly string[]): Promise<void> {
  for (const prefix of new Set(patterns.map((pattern) => splitPattern(pattern).fixedPrefix))) {
    const { counting, reason } = await supportAtOrAbove(opener, prefix);
    if (counting) continue;
    throw new Refusal(
      "unsupported",
      `quota.mode is require, but at ${quote(prefix)} ${reason}. With quota.mode: auto, volumes there are walked`,
    );
  }
}

/** kubelet may not have made its directories yet. */
async function supportAtOrAbove(opener: Opener, path: string): Promise<QuotaSupport> {
  try {
    const { realPath } = await opener.call(path, () => quotaAddon().projectFactsAt(path, []));
    return await opener.withRoot(realPath, {}, quotaSupport);
  } catch (error) {
    if (!errnoOf(error) || path === "/") throw error;
    return supportAtOrAbove(opener, dirname(path));
  }
}
