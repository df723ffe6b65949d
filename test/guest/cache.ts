export { cacheDirectory, cached } from "../../scripts/release/cache.ts";
