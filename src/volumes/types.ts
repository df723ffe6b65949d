import type { Caller } from "../jobs/types.ts";
import type { WalkOptions } from "../request/options.ts";
import type { UsageResult } from "../request/results.ts";
import type { UsageRequest } from "../request/schema.ts";

export interface Asker {
  caller: Caller;
  /** The leading part of the path that may hold symlinks. Default: all but the last name. */
  trustedPrefix?: string;
}

export interface Volumes {
  usage(request: UsageRequest, options: WalkOptions & Asker): Promise<UsageResult>;
  stop(): Promise<void>;
}
