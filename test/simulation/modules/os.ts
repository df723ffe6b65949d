// Stands in for node:os.
export { constants, homedir, hostname } from "node:os";

export const release = (): string => "6.12.0";
/** The node booted a day before the history. */
export const uptime = (): number => 86_400;
