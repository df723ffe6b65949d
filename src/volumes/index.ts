export { volumeRoutes } from "./routes.ts";
export { startVolumes } from "./service.ts";
