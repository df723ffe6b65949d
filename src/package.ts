import { dirname } from "node:path";
import manifest from "../package.json" with { type: "json" };

/** Right for both src/ and dist/, which lie one level below the package. */
export const packageRoot: string = dirname(import.meta.dirname);
export const version: string = manifest.version;
