"""A ROS 2 node that is a client of the service. It needs rclpy and pyzmq, and no inference package."""
