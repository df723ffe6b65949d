import * as z from "zod/mini";
import type { Services } from "../../../core/services/services.ts";
import type { Tracker } from "../../../core/tracking/tracker.ts";
import { booleanValue } from "../../../platform/config/values.ts";
import { usageRequestSchema } from "../../../platform/schema/request.ts";
import { usageResultSchema } from "../../../platform/schema/results.ts";
import type { Root } from "../../../platform/tree/root.ts";
import { Refusal } from "../../../platform/util/errors.ts";
import { defineRoute, type Route } from "../route.ts";

const maxUsageWalks = 64;

export function usageRoute(
  volumes: Pick<Tracker, "usage" | "usageOfTagged">,
  { config, opener, allowedPaths }: Pick<Services, "config" | "opener" | "allowedPaths">,
): Route {
  const walks = new Map<AbortController, Root>();

  return defineRoute({
    method: "GET",
    url: "/v1/usage",
    operationId: "getUsage",
    summary: "The bytes and inodes that a tree uses",
    query: z.extend(usageRequestSchema, { compare: z.optional(booleanValue) }),
    response: usageResultSchema,
    async handle(call) {
      const { query, inode } = call;
      const opening = { ...allowedPaths.admit(query.path), inode };
      const quick = await volumes.usageOfTagged(query, opening);
      if (quick) return quick;
      return opener.withRoot(query.path, opening, async (root, stopper) => {
        const beforeWalk = async (): Promise<void> => {
          // A stopped walk may hang on a dead server for good, so it counts only against its own filesystem.
          const counted = [...walks].filter(
            ([{ signal }, { facts }]) => !signal.aborted || facts.dev === root.facts.dev,
          );
          if (counted.length >= maxUsageWalks) {
            throw new Refusal("busy", `${maxUsageWalks} usage walks are running`, {
              remedy: "try again later",
            });
          }
          walks.set(stopper, root);
          // Unlike a job, a usage walk is of no use once its caller has gone.
          const clientGone = call.signal;
          clientGone.throwIfAborted();
          clientGone.addEventListener("abort", () => stopper.abort(clientGone.reason));
        };
        const { signal } = stopper;
        const { threads, maxCallsPerSecond, ioPriority } = config;
        try {
          return await volumes.usage(root, query, {
            threads,
            maxCallsPerSecond,
            ioPriority,
            beforeWalk,
            signal,
          });
        } catch (error) {
          throw signal.aborted ? signal.reason : error;
        } finally {
          walks.delete(stopper);
        }
      });
    },
  });
}
