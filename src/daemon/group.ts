import type { Config } from "../config/schema.ts";
import { messageOf, Refusal } from "../errors.ts";
import { resolveWishes } from "../prepare/wishes.ts";

/** The ID of `socketGroup`, looked up as a request's group is. */
export async function socketGroupOf({ socket, socketGroup }: Config): Promise<number | undefined> {
  if (socketGroup === undefined) return undefined;
  try {
    return (await resolveWishes({ path: socket, group: socketGroup })).group;
  } catch (error) {
    throw new Refusal("invalid-request", `socketGroup: ${messageOf(error)}`);
  }
}
