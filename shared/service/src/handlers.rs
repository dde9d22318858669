//! Generates gRPC handlers from a table of methods and their required roles.

/// Implements a gRPC service for a wrapper. Each call checks the caller's role, and delegates to the wrapped value's
/// method of the same name. Items after the table are copied as they are.
#[macro_export]
macro_rules! impl_grpc_handlers {
    (impl $($service:ident)::+ for $handlers:ty {
        $($role:ident: $method:ident($request:ty) -> $response:ty;)*
    } $($items:tt)*) => {
        #[tonic::async_trait]
        impl $($service)::+ for $handlers {
            $(async fn $method(&self, request: tonic::Request<$request>) -> Result<tonic::Response<$response>, tonic::Status> {
                let (caller, request) = $crate::auth::Caller::authorize_request(request, $crate::auth::Role::$role).map_err(rulebound_api::to_status)?;
                Ok(tonic::Response::new(self.0.$method(caller, request).await.map_err(rulebound_api::to_status)?))
            })*
            $($items)*
        }
    };
}
