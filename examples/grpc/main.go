// Command grpc serves and calls gRPC's health service over rnet.
package main

import (
	"context"
	"fmt"
	"log"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/rnetgrpc"
)

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	ln, err := rnet.Listen("tcp", "127.0.0.1:0") // was net.Listen
	if err != nil {
		return err
	}
	server := rnetgrpc.NewServer() // was grpc.NewServer
	healthpb.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(ln) }()
	defer server.GracefulStop()

	conn, err := rnetgrpc.NewClient(ln.Addr().String(), // was grpc.NewClient
		grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	response, err := healthpb.NewHealthClient(conn).Check(context.Background(), &healthpb.HealthCheckRequest{})
	if err != nil {
		return err
	}
	fmt.Println("the server is", response.GetStatus())
	return nil
}
